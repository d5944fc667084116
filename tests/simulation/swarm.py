"""The production actors and client on simulated machines."""

import contextvars
import inspect
import itertools
import random
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import trio

from peerd.actors.dht.actor import DhtActor
from peerd.actors.session.catalogue import Catalogue, OpenModel
from peerd.actors.session.draft import Draft
from peerd.actors.session.entry import EntrySettings
from peerd.actors.tree import taking_requests
from peerd.actors.world import World
from peerd.client.dialogue import Dialogue
from peerd.client.entries import Entries
from peerd.network.switchboard import open_switchboard
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import running, ungrouped
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.keys import Keys
from peerd.protocol.membership.records import DefaultModel
from peerd.protocol.model import Blocks
from peerd.protocol.requests.events import Done, Error, Progress, Route, Token
from peerd.protocol.requests.options import Options
from peerd.protocol.wire.keyring import Keyring
from peerd.protocol.wire.messages import DHT_SERVICE, Generate, GetStatus, GetSwarm, StatusReport, SwarmInfo
from tests.simulation.fake_model import (
    BLOCKS,
    MODEL,
    SHAPE,
    FakeDraft,
    FakeEngine,
    FakeText,
    reference,
    shape_of,
)
from tests.simulation.fake_network import KEY, FakeTransport, Internet
from tests.simulation.observer import Observer, RecordingLog, WatchedSpan
from tests.simulation.virtual_time import Freezer, current_machine, run_seeded


class Machine:
    """A process that can be frozen, killed, stopped in order and started again."""

    def __init__(self, swarm, name):
        self.swarm, self.name = swarm, name
        self.stored = Keys(KEY)  # what it starts with
        self.transport = self.network = self._freezer = None
        self.stopped = trio.Event()
        self.stopped.set()

    @property
    def alive(self):
        return not self.stopped.is_set() and not self._scope.cancel_called

    @property
    def frozen(self):
        return self._freezer is not None

    def launch(self):
        assert self.stopped.is_set()
        self.ready, self.stopped, self._scope = trio.Event(), trio.Event(), trio.CancelScope()
        self.transport = FakeTransport(
            self.swarm.internet, self.name, Keyring(self.stored.key, self.stored.history)
        )
        self.swarm.nursery.start_soon(self._live)

    async def start(self):
        await self.stopped.wait()
        self.launch()
        await self.ready.wait()
        return self

    async def _live(self):
        current_machine.set(self)
        with self._scope:
            async with AsyncExitStack() as services:
                self.network = await services.enter_async_context(open_switchboard(self.transport))
                await self.boot(services)
                self.ready.set()
                await trio.sleep_forever()
        self.transport.unplug()
        self.ready.set()
        self.stopped.set()

    async def store(self, keys):
        await trio.sleep(0.005)
        self.stored = keys

    def freeze(self):
        if self.alive and not self.frozen:
            self._freezer, self.transport.frozen = Freezer(self), True

    def thaw(self):
        if self.frozen:
            self._freezer.thaw()
            self._freezer, self.transport.frozen = None, False

    def stop(self):
        self.thaw()
        self._scope.cancel()

    def kill(self):
        self.transport.unplug()
        self.stop()


class Peer(Machine):
    def __init__(
        self,
        swarm,
        name,
        blocks,
        *,
        tokens=1000,
        max_length=MODEL.context,
        seconds=0.001,
        overhead=0,
        draft_errors=None,
        kind=FakeEngine,
        **engine,
    ):
        """The cache has room for `tokens` on all its blocks, and each takes `seconds` for a token.

        An engine call takes `overhead` more.
        With `draft_errors`, it has a draft model that is wrong once in that many tokens.
        """
        super().__init__(swarm, name)
        self.blocks = blocks and Blocks(*blocks)
        self.cache_bytes = shape_of(engine.get("width", 1)).size(self.blocks.count, tokens) if blocks else 0
        self.max_length, self.seconds = max_length, seconds
        self.engine = self.span = self.sessions = self.draft = None
        self.overhead, self.busy_seconds = overhead, 0
        self._draft_errors = draft_errors
        self._kind, self._engine_options = kind, engine

    async def boot(self, services):
        swarm = self.swarm
        log = RecordingLog(swarm.observer, self.name)
        self.transport.addresses = swarm.addresses
        world = self.world = World(self.network, MODEL, random.Random(swarm.random.random()), log)
        seeds = [Contact(peer.name) for peer in swarm.peers]
        self.dht = DhtActor(world, seeds, self.store)
        await services.enter_async_context(running(self.dht.run))
        if self.blocks:
            self.engine = self._kind(self.blocks, **self._engine_options)
            self.engine.misuses = swarm.observer.violations
            limits = {"cache_bytes": self.cache_bytes, "max_length": self.max_length}
            self.span = WatchedSpan(world, self.engine, self._compute, lambda _: self._run_briefly, **limits)
            self.span.observer = swarm.observer
            await services.enter_async_context(running(self.span.run))
        if self._draft_errors:
            self.draft_engine = FakeDraft(self._draft_errors, self._engine_options.get("snapshots", 1))
            self.draft_engine.misuses = swarm.observer.violations
            self.draft = Draft(
                self.draft_engine,
                self._run_briefly,
                lambda _: self._run_briefly,
                cache_bytes=SHAPE.size(BLOCKS, 2 * self.max_length),
            )
        settings = EntrySettings(FakeText(), self._run_briefly, self.max_length, self.draft)
        await self.take_requests(services, settings)

    async def take_requests(self, services, settings):
        async def opener(manifest):
            raise SetupError("this peer knows one model")

        own = OpenModel(self.world, settings)
        self.catalogue = Catalogue(own, opener, DefaultModel(0, MODEL.manifest.digest))
        await services.enter_async_context(running(self.catalogue.run))
        self.sessions = await services.enter_async_context(taking_requests(self.world, self.catalogue))

    async def _compute(self, function):
        await trio.lowlevel.checkpoint_if_cancelled()
        before, result = self.engine.computed, function()
        seconds = self.overhead + self.seconds * (self.engine.computed - before)
        self.busy_seconds += seconds
        with trio.CancelScope(shield=True):  # as a thread cannot be interrupted
            await trio.sleep(seconds)
        return result

    async def _run_briefly(self, function):
        await trio.sleep(0.001)
        return function()


@dataclass
class Request:
    """One call, running in the background on its client's machine."""

    message: Generate
    dialogue: Dialogue
    started: float
    events: list = field(default_factory=list)
    times: list = field(default_factory=list)  # of its tokens
    ending: Done | Error | None = None
    ended: float | None = None
    over: trio.Event = field(default_factory=trio.Event)
    _changed: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)

    def record(self, event):
        self.events.append(event)
        self.times += [trio.current_time()] * isinstance(event, Token)
        self._changed.unpark_all()

    def _of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    tokens = property(lambda self: self._of(Token))
    routes = property(lambda self: self._of(Route))
    progress = property(lambda self: self._of(Progress))
    ids = property(lambda self: [token.id for token in self.tokens])
    code = property(lambda self: getattr(self.ending, "code", "done"))
    longest_pause = property(lambda self: max(b - a for a, b in itertools.pairwise(self.times)))

    async def until(self, *, tokens=0, routes=0, progress=0):
        while len(self.tokens) < tokens or len(self.routes) < routes or len(self.progress) < progress:
            assert self.ending is None, self.ending
            await self._changed.park()
        assert self.ending is None, "the request ended before the test could disturb it"

    async def end(self):
        await self.over.wait()
        return self

    def expected(self, limit=MODEL.context, adapter=None):
        prompt = self.message.history + list(self.message.prompt or [])
        return reference(prompt, self.message.options, limit, adapter)

    async def assert_reference(self, adapter=None):
        await self.end()
        assert isinstance(self.ending, Done), self.ending
        assert (self.ids, self.ending.text, self.ending.finish_reason) == self.expected(adapter=adapter)
        assert "".join(token.text for token in self.tokens) == self.ending.text


class Client(Machine):
    def __init__(self, swarm, name, entries):
        super().__init__(swarm, name)
        self._invited = [Contact(peer.name) for peer in entries]

    async def boot(self, services):
        self.entries = Entries(self.network, self._invited)
        self._tasks = await services.enter_async_context(trio.open_nursery())
        self.entries.learn((await self.entries.ask(DHT_SERVICE, GetSwarm(), SwarmInfo)).entries)
        self._context = contextvars.copy_context()

    def spawn(self, function, *arguments):
        self._context.run(self._tasks.start_soon, function, *arguments)

    def generate(self, prompt, *, dialogue=None, fields=None, **options):
        """Without a `dialogue` to go on with, it closes its own."""
        options = Options(**{"seed": 1, "ignore_eos": True, "speculate": False} | options)
        fields = {"session": f"s{next(self.swarm.numbers)}"} | (fields or {})
        message = Generate(options=options, prompt=prompt, **fields)
        request = Request(message, dialogue or Dialogue(self.entries), trio.current_time())
        request.dialogue.rearm()

        async def run():
            try:
                request.ending = await request.dialogue.call(message, request.record)
                if dialogue is None:
                    request.dialogue.close()
            finally:
                request.ended = trio.current_time()
                request.over.set()
                request._changed.unpark_all()

        self.spawn(run)
        return request

    async def status(self):
        return (await self.entries.ask(DHT_SERVICE, GetStatus(), StatusReport)).status


class Swarm:
    def __init__(self, nursery, seed):
        self.nursery = nursery
        self.random = random.Random(seed)
        self.internet = Internet(self.random)
        self.observer = Observer()
        self.addresses = ()  # of every peer; give one, and they count as sharing a machine
        self.numbers = itertools.count()
        self.peers, self.clients = [], []

    async def add_peer(self, blocks, **options):
        self.peers.append(Peer(self, f"peer{len(self.peers)}", blocks, **options))
        return await self.peers[-1].start()

    async def add_peers(self, *spans, **options):
        return [await self.add_peer(blocks, **options) for blocks in spans]

    async def add_client(self, *entries):
        self.clients.append(Client(self, f"client{len(self.clients)}", entries or self.peers[:1]))
        return await self.clients[-1].start()

    def holder(self, request, block):
        leg = next(leg for leg in request.routes[-1].legs if leg.start <= block < leg.end)
        return next(peer for peer in self.peers if peer.name == leg.peer)

    def leftovers(self):
        """All that the living peers still hold for sessions."""
        found = []
        for peer in (peer for peer in self.peers if peer.alive and not peer.frozen):
            entry = peer.sessions.entry
            held = {
                "sessions": peer.sessions._sessions,
                "queued": len(entry.queue),
                "legs counted": +entry.legs_on,
                "links": [link for link in peer.network.links() if link.service not in (None, DHT_SERVICE)],
            }
            held["bytes reserved for drafts"] = peer.draft and peer.draft.ledger.reserved_bytes
            if peer.span:
                ledger = peer.span.ledger
                held |= {"legs": peer.span._legs, "reserved bytes": ledger.reserved_bytes}
                held["spares"] = peer.span._load.spares
                held["bytes unaccounted for"] = peer.engine.held_bytes - ledger.cached_bytes
            found += [f"{peer.name} has {what}: {amount}" for what, amount in held.items() if amount]
        return found

    async def assert_clean(self, after=0.1):
        await trio.sleep(after)
        assert not (left := self.leftovers()), left


@asynccontextmanager
async def open_swarm(seed=0, *, patience=3600):
    """Fails if an invariant was broken, or if the block takes more than `patience` virtual seconds."""
    violations = []
    try:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                swarm = Swarm(nursery, seed)
                try:
                    with trio.move_on_after(patience) as waiting:
                        yield swarm
                    swarm.observer.require(not waiting.cancelled_caught, "something hangs")
                finally:
                    violations += swarm.observer.violations
                    for machine in [*swarm.clients, *swarm.peers]:
                        machine.kill()
    finally:
        assert not violations, violations[0]  # rather than any crash that followed from it


def simulated(story):
    """Makes a test of `story(swarm, …)`, which runs on a virtual clock under two schedules."""

    def test(**parameters):
        for seed in range(2):

            async def main(seed=seed):
                async with open_swarm(seed) as swarm:
                    await story(swarm, **parameters)

            run_seeded(seed, main)

    signature = inspect.signature(story)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test
