"""One seed's story: a random swarm under random requests and faults, which is then healed and must work."""

import contextlib
import itertools
import math
import random
from unittest import mock

import trio

from peerd.client.dialogue import Dialogue
from peerd.client.transcript import Transcript
from peerd.protocol import limits
from peerd.protocol.doctor.rehearsal import RehearsedFailure
from peerd.protocol.membership.contact import Address
from peerd.protocol.requests.events import Done
from peerd.protocol.requests.options import Options
from peerd.protocol.span import batching
from peerd.protocol.wire.messages import Accepted, Generate
from tests.simulation.fake_model import BLOCKS, POISON, WORDS, reference
from tests.simulation.running_ahead import check_steps_were_understood, reckless_plans
from tests.simulation.self_placing import SelfPlacing, covered, start_together
from tests.simulation.spares import strike_beside_a_spare
from tests.simulation.swarm import open_swarm
from tests.simulation.virtual_time import move_to, run_seeded

MAX_LENGTH = 40
WIDTH = 256  # so a token's activations take a kilobyte
RATES = [50e3, 200e3, 1e6, 1e7]  # bytes a second
FAULTS = [
    "kill",
    "kill",
    "stop",
    "freeze",
    "freeze",
    "revive",
    "part",
    "reset",
    "slow",
    "cancel",
    "drain",
    "drain",
]
LETTER = 2  # ends a prompt on a whole character


@contextlib.contextmanager
def small_steps():
    """Lets short prompts fill windows and links, split over turns and outgrow reservations."""
    small = {
        "STEP_TOKENS": 5,
        "GUESSES": 3,
        "WINDOW_STEPS": 3,
        "TURN_TOKENS": 8,
        "FIRST_RESERVATION_TOKENS": 2,
        "SMALL_MESSAGE_BYTES": 2000,
        "LEAST_CREDIT_BYTES": 4000,
        "BACKLOG_BYTES": 4000,
        "SPARE_TOKENS": 6,
        "SPARE_BATCH_TOKENS": 2,
    }
    with mock.patch.multiple(limits, **small), mock.patch.object(batching, "SHORT_STEP_TOKENS", 2):
        yield


def run_storm(seed):
    """Returns the swarm's log. Raises, with the command that replays it, if an invariant breaks."""

    async def main():
        async with open_swarm(seed, patience=400) as swarm:
            await Storm(swarm).run()
            return swarm.observer.events

    try:
        with small_steps(), reckless_plans(seed):
            return run_seeded(seed, main)
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.simulation --seed {seed}")
        raise


class Storm:
    def __init__(self, swarm):
        self.swarm = swarm
        self.random = random.Random(swarm.random.random())
        self.require = swarm.observer.require
        self.common = self.words(14)  # prompts share a start, so that cached prefixes are reused
        self.running = []
        self.struck = set()
        self.spared = False  # whether some peer might become a warm spare
        self.safe = []  # if any, peers that cover the model and meet no fault, so that no request may fail

    def words(self, most):
        return self.random.choices(WORDS, k=self.random.randint(0, most))

    async def run(self):
        self.self_placing = self.random.random() < 0.2
        await (self.build_self_placing if self.self_placing else self.build)()
        for peer in self.swarm.peers:
            self.swarm.internet.delays[peer.name] = self.random.choice([0, 0.005, 0.02])
            self.swarm.internet.rates[peer.name] = self.random.choice(RATES)
        for _ in range(self.random.randint(1, 2)):
            await self.swarm.add_client(self.random.choice(self.swarm.peers))
        async with trio.open_nursery() as users:
            self.drains = await users.start(self.hold_drains)
            burst = self.random.random() < 0.25
            for _ in range(self.random.randint(4, 7) if burst else self.random.randint(1, 3)):
                users.start_soon(self.use, 0 if burst else self.random.uniform(0, 0.4))
            for _ in range(3 * self.self_placing):  # these meet the moves that the faults set off
                users.start_soon(self.use, self.random.uniform(1, 10))
            if self.spared and self.random.random() < 0.7:
                await strike_beside_a_spare(self)
            for _ in range(self.random.randint(1, 5)):
                await trio.sleep(self.random.choice([0.002, 0.03, 0.1, 0.2, 0.3, 3.5]) * self.random.random())
                self.strike()
            await trio.sleep(lull := self.random.choice([0.1, 2, 5, 12]))
            if lull > 4:
                self.check_nobody_waits_for_the_frozen()
            await self.heal()
        await self.demand_progress()
        self.check_links()
        check_steps_were_understood(self.swarm.observer)

    async def build_self_placing(self):
        sizes = self.random.choice([(3, 3, 3), (2, 2, 2, 2), (4, 2, 3), (6, 3, 3)])
        await start_together(self.swarm, *sizes, speed=3, max_length=MAX_LENGTH, width=WIDTH)

    async def build(self):
        random, swarm = self.random, self.swarm
        cuts = [0, *sorted(random.sample(range(1, BLOCKS), random.randint(0, 2))), BLOCKS]
        spans = list(itertools.pairwise(cuts))
        spares = [
            random.choice([*spans, tuple(sorted(random.sample(range(BLOCKS + 1), 2)))]) for _ in range(2)
        ]
        swarm.addresses = random.choice([(), (), (Address("one-host", 1),)])
        rewinds = random.random() < 0.85
        for blocks in spans + spares[: random.randint(0, 2)] + [None] * (random.random() < 0.2):
            tokens = random.choice([MAX_LENGTH, 2 * MAX_LENGTH, 10 * MAX_LENGTH])
            seconds = random.choice([0.001, 0.004])
            await swarm.add_peer(
                blocks,
                tokens=tokens,
                max_length=MAX_LENGTH,
                seconds=seconds,
                rewinds=rewinds,
                snapshots=(1, 7, 32)[len(swarm.peers) % 3],
                width=WIDTH,
                draft_errors=random.choice([None, None, 5]),
            )
        self.spared = len(swarm.peers) > len(spans) and not swarm.addresses
        if len(swarm.peers) > len(spans) and random.random() < 0.5:
            self.safe = swarm.peers[: len(spans)]

    def strike(self, victim=None, fault=None):
        random, swarm = self.random, self.swarm
        exposed = [peer for peer in swarm.peers if peer not in self.safe]
        victim = victim or random.choice(exposed + swarm.clients[1:])
        # An entry that cannot reach a block's only holder has no route, so the safe peers stay in touch.
        other = random.choice(exposed + swarm.clients if self.safe else swarm.peers + swarm.clients)
        fault = fault or random.choice(FAULTS)
        swarm.observer.note(victim.name, f"FAULT {fault}", {"other": other.name})
        self.struck |= {victim.name} if fault != "cancel" else set()
        match fault:
            case "kill":
                victim.kill()
            case "stop":
                victim.stop()
            case "drain" if victim in swarm.peers and victim.alive and victim.ready.is_set() and victim.span:
                drain = self.pause if isinstance(victim, SelfPlacing) else self.drain
                self.drains.start_soon(drain, victim, random.choice([0.05, 1, 3]), random.random() < 0.7)
            case "freeze":
                victim.freeze()
            case "revive":
                self.revive(random.choice(exposed))
            case "part":
                swarm.internet.partition(victim.name, other.name, one_way=random.random() < 0.3)
            case "reset":
                swarm.internet.reset(victim.name, other.name)
            case "slow":
                swarm.internet.delays[victim.name] = random.choice([0.05, 0.3])
            case "cancel" if self.running:
                request = random.choice(self.running)
                request.excuses.add("cancelled")
                request.dialogue.cancel()

    async def hold_drains(self, task_status):
        async with trio.open_nursery() as drains:
            task_status.started(drains)
            await trio.sleep_forever()

    async def drain(self, peer, seconds, then_stop):
        span = peer.span
        await move_to(peer)
        try:
            if await span.drain(seconds):
                self.require(not span.ledger.reserved_bytes, f"{peer.name} drained, but holds a reservation")
            if then_stop and peer.span is span:
                peer.stop()
        finally:
            span.reopen()

    async def pause(self, peer, seconds, then_stop):
        keeper = peer.keeper
        await move_to(peer)
        with trio.move_on_after(seconds):
            await keeper.rest()
        if then_stop and peer.keeper is keeper:
            peer.stop()

    def check_links(self):
        observer = self.swarm.observer
        step_bytes = limits.STEP_TOKENS * (4 * WIDTH + 50)
        # A lane may pass its bound by a step, and by a window of those that an entry relays.
        self.require(
            observer.least_room > -(1 + limits.WINDOW_STEPS) * step_bytes, "a backlog outgrew its bound"
        )
        self.require(self.swarm.internet.longest_queue < 1, "a link was overdrawn")
        if not observer.find("FAULT freeze") and not observer.find("FAULT part"):
            reasons = [fields["reason"] for _, _, _, fields in observer.find("route failed")]
            self.require(
                not any("silent" in reason for reason in reasons), "a live peer was taken for silent"
            )

    def check_nobody_waits_for_the_frozen(self):
        frozen = {machine.name for machine in self.swarm.peers + self.swarm.clients if machine.frozen}
        for peer in self.swarm.peers:
            if peer.alive and not peer.frozen:
                held_for = {link.remote for link in peer.network.links() if link.service}
                self.require(not held_for & frozen, f"{peer.name} still serves {held_for & frozen}")

    def revive(self, peer):
        peer.thaw()
        if peer.stopped.is_set():
            peer.launch()

    async def heal(self):
        self.swarm.observer.note("all", "HEAL", {})
        self.drains.cancel_scope.cancel()
        self.swarm.internet.heal()
        self.swarm.internet.delays.clear()
        for client in self.swarm.clients:
            client.thaw()
        for peer in self.swarm.peers:
            if not peer.alive:
                await peer.stopped.wait()
            self.revive(peer)
        for peer in self.swarm.peers:
            await peer.ready.wait()
            if isinstance(peer, SelfPlacing):
                await peer.keeper.resume()

    async def demand_progress(self):
        self.swarm.internet.rates.clear()  # no ending waits for a spare, whose close a slow wire would delay
        await trio.sleep(limits.SILENT_TICKS * limits.TICK_SECONDS + 1)
        while not covered(self.swarm):  # noqa: ASYNC110 - the clock is virtual
            await trio.sleep(1)
        self.safe = self.swarm.peers
        await self.call(await self.swarm.add_client(self.random.choice(self.swarm.peers)), calm=True)
        await self.swarm.assert_clean()

    async def use(self, delay):
        await trio.sleep(delay)
        client = self.random.choice([client for client in self.swarm.clients if client.alive])
        await (self.converse if self.random.random() < 0.25 else self.call)(client)

    def prompt(self):
        return [*self.common[: self.random.randint(0, 14)], *self.words(5), LETTER]

    def options(self):
        stop = self.random.choice([(), (), ("abd",), ("😀c", "dd")])
        switches = {name: self.random.random() < 0.7 for name in ("ignore_eos", "speculate")}
        return {"seed": self.random.randrange(3), "stop": stop, **switches}

    async def call(self, client, *, calm=False):
        random, prompt, options = self.random, self.prompt(), self.options()
        options["max_new_tokens"] = 2 if calm else random.choice([None, 1, 6, 12, 16])
        excuses = set()
        match "" if calm else random.choice(["poison", "long", "timeout", *[""] * 12]):
            case "poison":
                prompt, excuses = [*prompt, POISON, LETTER], {"internal"}
            case "long":
                options["max_new_tokens"], excuses = MAX_LENGTH, {"too_long"}
            case "timeout":
                options["timeout"] = random.choice([0.01, 0.1, 2])
        cut = (
            RehearsedFailure(random.randrange(BLOCKS), random.randint(1, 8))
            if random.random() < 0.1
            else None
        )
        request = await self.follow(client.generate(prompt, fields={"cut": cut}, **options), excuses)
        self.require(
            request.code != "done" or not excuses or not request.ending, f"no {excuses} where one is due"
        )
        if isinstance(request.ending, Done):
            self.require(request.ending.text == request.expected(MAX_LENGTH)[1], f"wrong text: {request}")

    async def converse(self, client):
        """Several calls in one session must give the text of one call."""
        dialogue, transcript, text = Dialogue(client.entries), Transcript(), ""
        prompt, options = self.prompt(), self.options()
        session = Generate(f"c{next(self.swarm.numbers)}", Options(), max_length=MAX_LENGTH)
        for turn in range(self.random.randint(1, 4)):
            known = transcript.continued_by(session)
            fields = {
                name: getattr(known, name)
                for name in ("session", "history", "unsettled", "shown", "max_length")
            }
            count = self.random.randint(1, 4)
            request = client.generate(
                None if turn else prompt, dialogue=dialogue, fields=fields, max_new_tokens=count, **options
            )
            await self.follow(request, set(), whole=False)
            if not isinstance(request.ending, Done):
                break
            transcript.add_prompt(
                next(event.prompt for event in request.events if isinstance(event, Accepted))
            )
            for token in request.tokens:
                transcript.add(token)
            text += request.ending.text
            one_call = Options(max_new_tokens=len(transcript.tokens) - len(prompt), **options)
            ids, whole, finish = reference(prompt, one_call, MAX_LENGTH)
            self.require(
                (transcript.tokens, request.ending.finish_reason) == (prompt + ids, finish), "wrong turn"
            )
            confirmed = any(
                leg.confirmed for leg in request.ending.closed
            )  # or held_back went with the entry
            self.require(text + request.ending.held_back == whole or not confirmed, f"wrong text: {text!r}")
            await trio.sleep(self.random.choice([0, 0.1]))
            if finish == "stop" or not client.alive:
                break
        if client.alive:
            client.spawn(dialogue.release)

    async def follow(self, request, excuses, *, whole=True):
        request.excuses = set(excuses)
        self.running.append(request)
        await request.end()
        self.running.remove(request)
        ending, took = request.ending, request.ended - request.started
        if ending is None:  # its client was killed
            return request
        if whole and POISON not in request.message.prompt and "too_long" not in excuses:
            ids, _, finish = request.expected(MAX_LENGTH)
            self.require(request.ids == ids[: len(request.ids)], f"wrong tokens: {request.ids}, not {ids}")
            self.require(
                request.code != "done" or (request.ids, ending.finish_reason) == (ids, finish), "cut short"
            )
        allowed = request.excuses | {"done"}
        allowed |= (
            {"deadline_exceeded"} if took >= (request.message.options.timeout or math.inf) - 1e-6 else set()
        )
        allowed |= {"busy"} if took >= limits.QUEUE_SECONDS else set()
        allowed |= set() if self.safe else {"no_route", "unreachable"}
        self.require(request.code in allowed, f"{request.message.session} ended in {ending}")
        if isinstance(ending, Done):
            self.check_ending(request)
        return request

    def check_ending(self, request):
        ending, observer, session = request.ending, self.swarm.observer, request.message.session
        route = [leg.peer for leg in reversed(request.routes[-1].legs)]
        self.require([leg.peer for leg in ending.closed] == route, f"the ending lists {ending.closed}")
        self.require(ending.text == "".join(token.text for token in request.tokens), "the texts do not join")
        involved = {machine for _, machine, _, _ in observer.find("session started", session=session)}
        involved |= {machine.name for machine in self.swarm.clients}
        for leg in ending.closed:
            self.require(
                leg.confirmed or self.struck & (involved | {leg.peer}), "a healthy leg is unconfirmed"
            )
        if not self.struck and not request.message.cut:  # or a leg of an earlier route may rightly linger
            still_open = [peer for peer, owner in observer.open_legs.values() if owner == session]
            self.require(not still_open, "the caller got its ending before the legs closed")
