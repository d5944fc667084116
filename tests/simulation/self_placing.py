"""Simulated peers that choose their own blocks."""

import random

import trio

from peerd.actors.dht.actor import DhtActor
from peerd.actors.placing.claims import Claims
from peerd.actors.placing.keeper import Keeper
from peerd.actors.session.entry import EntrySettings
from peerd.actors.world import World
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import running
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import DeviceOffer, Offer
from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.placing.placement import cache_budget
from tests.simulation.fake_model import BLOCKS, MODEL, SHAPE, FakeText
from tests.simulation.observer import RecordingLog, WatchedSpan
from tests.simulation.swarm import Peer

BLOCK_BYTES = 10**8
FOOTPRINT = Footprint((BLOCK_BYTES,) * BLOCKS, 0, 0, 0, SHAPE)
LOADING_SECONDS = 3


class SelfPlacing(Peer):
    """Also its own keeper's host. It has memory for `holds` blocks, and a long context on them."""

    def __init__(self, swarm, name, holds, *, speed=1.0, blocks=None, **options):
        super().__init__(swarm, name, None, seconds=0.01 / speed, **options)
        device = DeviceOffer(FOOTPRINT, holds * BLOCK_BYTES + 10**6, BLOCK_BYTES / self.seconds)
        self.offer = Offer((device,), None, self.max_length, blocks is None, (Blocks(0, BLOCKS),))
        self.loads = []
        self.loading_seconds = LOADING_SECONDS
        self.unreadable = set()  # blocks that fail to load
        self._chosen = blocks and Blocks(*blocks)

    async def boot(self, services):
        start, swarm = services.enter_async_context, self.swarm
        self.span = None
        log = RecordingLog(swarm.observer, self.name)
        world = self.world = World(self.network, MODEL, random.Random(swarm.random.random()), log)
        await start(running(DhtActor(world, [Contact(peer.name) for peer in swarm.peers]).run))
        self.claims = Claims(world)
        await start(running(self.claims.run))
        self.keeper = Keeper(world, self.claims, self, self._chosen)
        await start(running(self.keeper.run))
        await self.take_requests(services, EntrySettings(FakeText(), self._run_briefly, self.max_length))

    async def load(self, blocks, progress):
        assert self.span is None, "it loads before it has given its memory back"
        self.loads.append(blocks)
        for second in range(self.loading_seconds):
            progress("Loading", second, self.loading_seconds)
            await trio.sleep(1)
        if self.unreadable & set(range(blocks.start, blocks.end)):
            raise SetupError("a file is damaged")
        self.blocks, self.engine = blocks, self._kind(blocks, **self._engine_options)
        self.engine.misuses = self.swarm.observer.violations
        cache = cache_budget(blocks, FOOTPRINT, self.offer.devices[0].memory, None, self.max_length)
        self.span = WatchedSpan(
            self.world,
            self.engine,
            self._compute,
            lambda _: self._run_briefly,
            cache_bytes=cache,
            max_length=self.max_length,
        )
        self.span.observer = self.swarm.observer
        return [self.span]

    async def reclaim(self):
        self.span = self.blocks = None


async def start_together(swarm, *sizes, **options):
    first = len(swarm.peers)
    peers = [SelfPlacing(swarm, f"peer{first + n}", size, **options) for n, size in enumerate(sizes)]
    swarm.peers += peers
    for peer in peers:
        peer.launch()
    for peer in peers:
        await peer.ready.wait()
    return peers


def covered(swarm):
    spans = [peer.blocks for peer in swarm.peers if peer.alive and peer.blocks]
    return {block for span in spans for block in range(span.start, span.end)} == set(range(BLOCKS))
