"""Simulated peers of a swarm with two models, which may follow its default."""

import random
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import trio

from peerd.actors.dht.actor import DhtActor
from peerd.actors.placing.claims import Claims
from peerd.actors.placing.keeper import Keeper
from peerd.actors.session.catalogue import Catalogue, OpenModel
from peerd.actors.session.entry import EntrySettings
from peerd.actors.steward import Steward
from peerd.actors.tree import taking_requests
from peerd.actors.world import World
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import running
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import DefaultModel
from peerd.protocol.model import Manifest
from tests.simulation.fake_model import MODEL, FakeEngine, FakeText
from tests.simulation.observer import RecordingLog
from tests.simulation.self_placing import SelfPlacing

OTHER = msgspec.structs.replace(MODEL, manifest=Manifest("other", None, {"config.json": "1"}))
MODELS = {model.manifest.digest: model for model in (MODEL, OTHER)}
FIRST, SECOND = MODELS
SALTS = {FIRST: None, SECOND: "b0b"}  # the second model answers as the first would with this adapter


class OtherEngine(FakeEngine):
    def new_cache(self, blocks, adapter=None):
        cache = super().new_cache(blocks)
        cache.adapter = SALTS[SECOND]
        return cache


class Member(SelfPlacing):
    def __init__(self, swarm, name, holds, model=None):
        super().__init__(swarm, name, holds)
        self.follows, self.model = model is None, model or FIRST
        self.default = DefaultModel(0, FIRST)
        self.unopenable = set()
        self.held = []  # the models whose keepers it has run

    async def boot(self, services):
        start, swarm = services.enter_async_context, self.swarm
        self.span = None
        log = RecordingLog(swarm.observer, self.name)
        world = self.world = World(
            self.network, MODELS[self.model], random.Random(swarm.random.random()), log
        )
        await start(running(DhtActor(world, [Contact(peer.name) for peer in swarm.peers]).run))
        self.claims = Claims(world)
        await start(running(self.claims.run))
        self.catalogue = Catalogue(self.opened(self.model), self._open, self.default, follows=self.follows)
        await start(running(self.catalogue.run))
        await self.claims.announce()
        await self.catalogue.until_open()
        await start(
            running(Steward(self.catalogue, self.claims, self._keeping, returning=bool(self.held)).run)
        )
        self.sessions = await start(taking_requests(world, self.catalogue))
        await self.catalogue.until_known()

    def opened(self, digest):
        settings = EntrySettings(FakeText(), self._run_briefly, self.max_length)
        return OpenModel(replace(self.world, model=MODELS[digest]), settings)

    def serve(self, digest):
        self.catalogue.choose(self.opened(digest))

    async def _open(self, manifest):
        await trio.sleep(self.world.jitter(2))
        if manifest.digest in self.unopenable:
            raise SetupError("its tokenizer is damaged")
        return self.opened(manifest.digest)

    @asynccontextmanager
    async def _keeping(self, world):
        self.world, self.model = world, world.model.manifest.digest
        self.held.append(self.model)
        self._kind = FakeEngine if self.model == FIRST else OtherEngine
        try:
            yield Keeper(world, self.claims, self, None)
        finally:
            self.span = self.blocks = None


async def add_members(swarm, *sizes, model=None):
    first = len(swarm.peers)
    peers = [Member(swarm, f"peer{first + n}", size, model) for n, size in enumerate(sizes)]
    swarm.peers += peers
    for peer in peers:
        peer.launch()
    for peer in peers:
        await peer.ready.wait()
    return peers
