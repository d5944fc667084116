"""The checkpoints behind a peer's catalogue: it opens each for the entry, and one for the keeper."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import trio

from peerd.actors.placing.claims import Claims
from peerd.actors.placing.keeper import Keeper
from peerd.actors.session.catalogue import Catalogue, OpenModel
from peerd.actors.session.draft import Draft
from peerd.actors.session.entry import EntrySettings
from peerd.actors.world import World
from peerd.daemon.compute import new_compilers, open_compute_thread
from peerd.daemon.host import ThisMachine, open_host
from peerd.daemon.preparing import Loader, closing_off_loop
from peerd.daemon.state.folder import Membership
from peerd.engine.chat.model_text import load_text
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.shared.opening import share
from peerd.protocol import limits
from peerd.protocol.doctor.examination import UnusedGpu
from peerd.protocol.lifetime import running
from peerd.protocol.membership.records import DefaultModel
from peerd.protocol.model import Manifest
from peerd.protocol.weight_formats import WEIGHT_FORMATS

if TYPE_CHECKING:
    from peerd.daemon.gateway.app import Gateway


class Library:
    catalogue: Catalogue  # once started

    def __init__(self, world: World, loader: Loader, claims: Claims, gateway: "Gateway | None") -> None:
        self.loader = loader
        self.checkpoints: dict[str, Checkpoint] = {}
        self.spent = 0  # the RAM that the draft and the encoder took
        self.quantization = "none"  # this peer's last
        self.unused_gpus: list[UnusedGpu] = []
        self._world = world
        self._claims = claims
        self._gateway = gateway
        self._compilers = new_compilers()
        self._large_prompts = trio.CapacityLimiter(limits.LARGE_PROMPTS)

    async def start(self, checkpoint: Checkpoint, swarm: Membership, services: AsyncExitStack) -> None:
        """Loads the tokenizer and the draft of the model that the peer starts with."""
        loader, self.quantization = self.loader, swarm.quantization
        world, entry = await self.open(checkpoint)
        if loader.settings.draft is not None:
            owner = await services.enter_async_context(closing_off_loop())
            loaded = await loader.draft(loader.settings.draft, entry.text, entry.max_length, owner)
            thread, self.spent = services.enter_context(open_compute_thread()), loaded.memory
            draft = Draft(loaded.engine, thread, self._compilers, cache_bytes=loaded.cache_bytes)
            entry = replace(entry, draft=draft)
        default, follows = swarm.default or DefaultModel(0, swarm.manifest.digest), not loader.settings.model
        self.catalogue = Catalogue(
            OpenModel(world, entry), self._open_manifest, default, swarm.others, follows=follows
        )
        loader.members.activity.live = lambda: self.catalogue.live
        await services.enter_async_context(running(self.catalogue.run))

    async def open(self, checkpoint: Checkpoint) -> OpenModel:
        loader, digest = self.loader, checkpoint.info.manifest.digest
        text = await loader.off_loop(lambda _: load_text(checkpoint))
        await loader.off_loop(lambda _: text.index_large_vocabulary())
        # Tokenizing holds nothing, so an ending need not wait for it.
        offload = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
        large = partial(offload, limiter=self._large_prompts)
        entry = EntrySettings(
            text, offload, loader.max_length(checkpoint), compilers=self._compilers, offload_large=large
        )
        if self._gateway is not None:
            await self._gateway.prepare_for(digest, text)
            entry = replace(entry, report=self._gateway.metrics.report)
        self.checkpoints[digest] = await loader.off_loop(lambda _: share(checkpoint, loader.members))
        return OpenModel(replace(self._world, model=checkpoint.info), entry)

    async def _open_manifest(self, manifest: Manifest) -> OpenModel:
        return await self.open(await self.loader.checkpoint_of(manifest))

    @asynccontextmanager
    async def keeping(self, world: World) -> AsyncIterator[Keeper | None]:
        loader, manifest = self.loader, world.model.manifest
        await self._choose_quantization()
        if loader.settings.blocks is None:
            yield None
            return
        if manifest.digest != self._world.model.manifest.digest:
            loader = loader.for_model(manifest.name)
        checkpoint = self.checkpoints[manifest.digest]
        async with open_host(world, loader, checkpoint, self.quantization, self.spent) as host:
            self.unused_gpus = host.unused_gpus
            async with running(partial(self._follow_sources, host)):
                yield Keeper(world, self._claims, host, host.blocks)

    async def _follow_sources(self, host: ThisMachine, task_status: trio.TaskStatus[None]) -> None:
        """Whether a peer without the Hub can move depends on what the others have."""

        def sources() -> object:
            return {
                (r.peer, r.models.open, r.intent.offer and r.intent.offer.on_disk) for r in catalogue.live
            }

        catalogue, claims = self.catalogue, self._claims
        known = sources()
        task_status.started()
        while host.depends_on_members:
            await catalogue.until(lambda: sources() != known)  # noqa: B023
            known = sources()
            with suppress(OSError):  # A folder that has gone is reported if a load needs it.
                await self.loader.off_loop(lambda _: host.look_at_disk())
            if offer := claims.intent.offer:
                looked = {"on_disk": host.offer.on_disk, "only_on_disk": host.offer.only_on_disk}
                claims.state(offer=msgspec.structs.replace(offer, **looked))

    async def _choose_quantization(self) -> None:
        """The owner's choice, else that of most other peers of its model, else this peer's last."""
        chosen: str = self.loader.settings.quantize
        if chosen == "auto":
            await self._claims.announce()
            usual = Counter(record.intent.quantization for record in self._claims.live)
            chosen = max(WEIGHT_FORMATS, key=lambda name: (usual[name], name == self.quantization))
        self._claims.state(quantization=chosen)
        self.quantization = chosen
