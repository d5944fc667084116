"""This machine as its keeper uses it: what its devices could hold, and loading spans onto them."""

import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress

import msgspec
import trio
from humanfriendly import format_size

from peerd.actors.span.actor import SpanActor
from peerd.actors.world import Offload, World
from peerd.daemon.compute import new_compilers, open_compute_thread
from peerd.daemon.preparing import Loader, closed_unless_awaited, closing_off_loop
from peerd.daemon.survey import Place, Survey, log_engines, survey
from peerd.engine.choice import EngineOptions, choose_path, quantization_of
from peerd.engine.engines import load_engine, open_adapters, stored_footprint
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.disk.records import note_unloaded
from peerd.engine.files.shared.opening import can_get_blocks
from peerd.engine.hardware.reclaim import reclaim_memory
from peerd.engine.hardware.spilling import most_cache
from peerd.protocol.engine import Engine, OnProgress
from peerd.protocol.errors import DoesNotFit, SetupError
from peerd.protocol.membership.records import DeviceOffer, Offer
from peerd.protocol.model import Blocks
from peerd.protocol.placing.placement import cache_budget, check_cache_size, spans_in
from peerd.protocol.routes.adapter_names import check_announceable


class ThisMachine:
    def __init__(
        self,
        world: World,
        loader: Loader,
        checkpoint: Checkpoint,
        found: Survey,
        threads: Sequence[Offload],
        engines: ExitStack,
    ) -> None:
        places, self.blocks, self.unused_gpus = found
        self._engines = engines  # closes those that were loaded since the last `reclaim`
        self._world = world
        self._loader = loader
        self._checkpoint = checkpoint
        self._places = places
        self._threads = threads
        self._has_loaded = False
        self._loading = threading.Lock()  # a cancelled load runs on to its next report
        self._looking = threading.Lock()
        self.offer = Offer(
            tuple(place.offered for place in places),
            loader.settings.attn_cache_size,
            loader.max_length(checkpoint),
            movable=found.blocks is None,
            only_on_disk=not checkpoint.can_download,
            adapters=tuple(adapter.id for adapter in places[0].options.adapters),
        )
        check_announceable(self.offer.adapters, len(places))

    @property
    def depends_on_members(self) -> bool:
        """For the blocks that it might move to."""
        has_all = self.offer.on_disk == (Blocks(0, self._checkpoint.info.blocks),)
        return self.offer.movable and not (self._checkpoint.can_download or has_all)

    def look_at_disk(self) -> None:
        checkpoint = self._checkpoint
        with self._looking:
            on_disk = checkpoint.blocks_on_disk(tied=self.offer.devices[0].footprint.shared_bytes > 0)
            self.offer = msgspec.structs.replace(self.offer, on_disk=tuple(on_disk))
            if self.depends_on_members:
                limited = not can_get_blocks(checkpoint, has_some=bool(on_disk))
                self.offer = msgspec.structs.replace(self.offer, only_on_disk=limited)

    async def load(self, blocks: Blocks, progress: OnProgress) -> list[SpanActor]:
        def load(show: OnProgress) -> dict[int, tuple[Engine, int]]:
            def report(label: str, done: int, total: int) -> None:
                show(label, done, total)
                progress(label, done, total)

            with self._loading, suppress(trio.Cancelled):  # whose traceback would hold the weights
                return self._load_all(blocks, report)
            return {}

        return [
            SpanActor(
                self._world,
                engine,
                self._threads[index],
                new_compilers(),
                cache_bytes=cache_bytes,
                max_length=self.offer.max_length,
                device=self._places[index].options.device,
            )
            for index, (engine, cache_bytes) in (await self._loader.off_loop(load)).items()
        ]

    async def reclaim(self) -> None:
        def reclaim() -> None:
            with self._loading:
                self._engines.close()
                reclaim_memory()
                note_unloaded(self._checkpoint.info.manifest)

        await trio.to_thread.run_sync(reclaim, abandon_on_cancel=True)

    def _load_all(self, blocks: Blocks, report: OnProgress) -> dict[int, tuple[Engine, int]]:
        spans = spans_in(blocks, self.offer)
        for index, part in spans.items():  # a refusal should come before any download
            self._cache_bytes(part, self._places[index].offered)
        if not self._has_loaded:  # only now, so that a refusal is the only line
            self._has_loaded = True
            log_engines(self._loader, self._checkpoint, self._places)
        self._checkpoint.prefetch(blocks, report)
        with closed_unless_awaited(self._engines) as engines:
            loaded = {at: self._load(part, self._places[at], report, engines) for at, part in spans.items()}
            self.look_at_disk()
        return loaded

    def _cache_bytes(self, blocks: Blocks, offered: DeviceOffer) -> int:
        return cache_budget(
            blocks, offered.footprint, offered.memory, self.offer.cache, self.offer.max_length
        )

    def _load(
        self, blocks: Blocks, place: Place, report: OnProgress, engines: ExitStack
    ) -> tuple[Engine, int]:
        checkpoint, options, settings = self._checkpoint, place.options, self._loader.settings
        sizes = stored_footprint(checkpoint, blocks, options, report)
        cache = self._cache_bytes(blocks, msgspec.structs.replace(place.offered, footprint=sizes))
        in_ram = {}
        if own := options.device_bytes:
            if not (settings.attn_cache_size or settings.max_length):
                cache = min(cache, most_cache(sizes, blocks, own))
            in_ram["in_ram"] = format_size(max(0, sizes.weights(blocks) + cache - own))
        self._world.log.info(
            "loading",
            blocks=str(blocks),
            device=options.device,
            path=choose_path(checkpoint, options)[0],
            quantization=quantization_of(checkpoint, options),
            weights=format_size(sizes.weights(blocks)),
            cache=format_size(cache),
            threads=options.threads,
            **in_ram,
        )
        engine = load_engine(checkpoint, blocks, options, report, cache_bytes=cache)
        engines.callback(engine.close)
        return engine, cache


@asynccontextmanager
async def open_host(
    world: World, loader: Loader, checkpoint: Checkpoint, quantization: str, spent: int
) -> AsyncIterator[ThisMachine]:
    """`spent` is the RAM that the draft and the encoder took."""
    settings = loader.settings
    named = settings.adapter
    adapters = await loader.off_loop(lambda report: open_adapters(checkpoint, named, report)) if named else ()

    async def survey_for(quantize: str) -> Survey:
        common = EngineOptions(
            loader.threads, settings.engine, quantize, settings.cache_dtype, adapters=adapters
        )
        return await loader.off_loop(lambda _: survey(loader, checkpoint, common, spent))

    try:
        found = await survey_for(quantization)
    except SetupError as error:
        if settings.quantize != "auto" or quantization == "none":
            raise
        world.log.warning(f"the swarm uses {quantization}, which this peer cannot", reason=str(error))
        found = await survey_for("none")
    check_cache_size(settings.attn_cache_size, found.places[0].offered.footprint, 1)
    async with AsyncExitStack() as stack:
        threads = [stack.enter_context(open_compute_thread()) for _ in found.places]
        engines = await stack.enter_async_context(closing_off_loop())
        unloading = await stack.enter_async_context(closing_off_loop())
        unloading.callback(note_unloaded, checkpoint.info.manifest)
        host = ThisMachine(world, loader, checkpoint, found, threads, engines)
        await loader.off_loop(lambda _: host.look_at_disk())
        try:
            yield host
        except DoesNotFit as error:
            others = " with ".join(f"--{name}" for name in ("draft", "embedding") if getattr(settings, name))
            raise DoesNotFit(
                f"{error} {others} takes another {format_size(spent)}." if spent else error
            ) from None
