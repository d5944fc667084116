"""This machine as its keeper uses it: what its devices could hold, and loading spans onto them."""

import dataclasses
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import NamedTuple

import msgspec
import trio
from humanfriendly import format_size

from peerd.actors.span.actor import SpanActor
from peerd.actors.world import Offload, World
from peerd.daemon.compute import new_compilers, open_compute_thread
from peerd.daemon.preparing import Loader
from peerd.engine.adapters import Adapter
from peerd.engine.engines import (
    EngineOptions,
    choose_path,
    footprint,
    load_engine,
    open_adapters,
    quantization_of,
    stored_footprint,
)
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.hardware.bandwidth import bytes_per_second
from peerd.engine.hardware.devices import Device, choose_devices
from peerd.engine.hardware.reclaim import reclaim_memory
from peerd.engine.hardware.resources import usable_memory
from peerd.protocol.engine import Engine, OnProgress
from peerd.protocol.errors import DoesNotFit, SetupError
from peerd.protocol.membership.records import DeviceOffer, Offer
from peerd.protocol.model import Blocks
from peerd.protocol.placing.placement import cache_budget, check_cache_size, spans_in
from peerd.protocol.routes.adapter_names import check_announceable


class _Place(NamedTuple):
    options: EngineOptions
    offered: DeviceOffer


class ThisMachine:
    def __init__(
        self,
        world: World,
        loader: Loader,
        checkpoint: Checkpoint,
        places: Sequence[_Place],
        threads: Sequence[Offload],
    ) -> None:
        self._world = world
        self._loader = loader
        self._checkpoint = checkpoint
        self._places = places
        self._threads = threads
        self._loading = threading.Lock()  # a cancelled load runs on to its next report
        self.offer = Offer(
            tuple(place.offered for place in places),
            loader.settings.attn_cache_size,
            loader.max_length(checkpoint),
            movable=loader.settings.blocks == "auto",
            only_on_disk=not checkpoint.can_download,
            adapters=tuple(adapter.id for adapter in places[0].options.adapters),
        )
        check_announceable(self.offer.adapters, len(places))

    def look_at_disk(self) -> None:
        on_disk = self._checkpoint.blocks_on_disk(tied=self.offer.devices[0].footprint.shared_bytes > 0)
        self.offer = msgspec.structs.replace(self.offer, on_disk=tuple(on_disk))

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
                reclaim_memory()

        await trio.to_thread.run_sync(reclaim, abandon_on_cancel=True)

    def _load_all(self, blocks: Blocks, report: OnProgress) -> dict[int, tuple[Engine, int]]:
        spans = spans_in(blocks, self.offer)
        for index, part in spans.items():  # a refusal should come before any download
            self._cache_bytes(part, self._places[index].offered)
        self._checkpoint.prefetch(blocks, report)
        loaded = {index: self._load(part, self._places[index], report) for index, part in spans.items()}
        self.look_at_disk()
        trio.from_thread.check_cancelled()
        return loaded

    def _cache_bytes(self, blocks: Blocks, offered: DeviceOffer) -> int:
        return cache_budget(
            blocks, offered.footprint, offered.memory, self.offer.cache, self.offer.max_length
        )

    def _load(self, blocks: Blocks, place: _Place, report: OnProgress) -> tuple[Engine, int]:
        checkpoint, options, log = self._checkpoint, place.options, self._world.log
        path, declined = choose_path(checkpoint, options)
        if declined:
            log.warning("not using the native kernel, which is faster", reason=declined)
        sizes = stored_footprint(checkpoint, blocks, options, report)
        cache = self._cache_bytes(blocks, msgspec.structs.replace(place.offered, footprint=sizes))
        log.info(
            "loading",
            blocks=str(blocks),
            device=options.device,
            path=path,
            quantization=quantization_of(checkpoint, options),
            weights=format_size(sizes.weights(blocks)),
            cache=format_size(cache),
            threads=options.threads,
        )
        return load_engine(checkpoint, blocks, options, report), cache


def _survey(
    loader: Loader, checkpoint: Checkpoint, quantization: str, spent: int, adapters: tuple[Adapter, ...]
) -> list[_Place]:
    settings = loader.settings
    common = EngineOptions(loader.threads, settings.engine, quantization, settings.cache_dtype)

    def memory_on(device: Device) -> int:
        if device.free_bytes is None:
            if loader.memory > (limit := usable_memory().total):
                loader.log.warning(
                    "--memory is more than this machine or container has, so the peer may be killed",
                    limit=format_size(limit),
                )
            return loader.memory - spent
        memory = min(device.free_bytes, settings.memory or device.free_bytes)
        return max(0, memory - spent) if device.name == "mps" else memory  # whose memory is the machine's

    places = []
    for device in choose_devices(settings.device, checkpoint, common):
        options = dataclasses.replace(common, device=device.name, adapters=adapters)
        sizes, memory = footprint(checkpoint, options), memory_on(device)
        speed = bytes_per_second(device.name, options.threads) if memory else 1
        places.append(_Place(options, DeviceOffer(sizes, memory, speed)))
    return places


@asynccontextmanager
async def open_host(
    world: World, loader: Loader, checkpoint: Checkpoint, quantization: str, spent: int
) -> AsyncIterator[ThisMachine]:
    """`spent` is the RAM that the draft took."""
    named = loader.settings.adapter
    adapters = await loader.off_loop(lambda report: open_adapters(checkpoint, named, report)) if named else ()
    try:
        places = await loader.off_loop(lambda _: _survey(loader, checkpoint, quantization, spent, adapters))
    except SetupError as error:
        if loader.settings.quantize != "auto" or quantization == "none":
            raise
        world.log.warning(f"the swarm uses {quantization}, which this peer cannot", reason=str(error))
        places = await loader.off_loop(lambda _: _survey(loader, checkpoint, "none", spent, adapters))
    check_cache_size(loader.settings.attn_cache_size, places[0].offered.footprint, 1)
    with ExitStack() as stack:
        threads = [stack.enter_context(open_compute_thread()) for _ in places]
        host = ThisMachine(world, loader, checkpoint, places, threads)
        await loader.off_loop(lambda _: host.look_at_disk())
        try:
            yield host
        except DoesNotFit as error:
            raise DoesNotFit(
                f"{error} --draft takes another {format_size(spent)}." if spent else error
            ) from None
