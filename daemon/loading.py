"""Loads a peer's model off the loop: first what describes it, then the spans that fit."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import psutil
import trio
from humanfriendly import format_size
from structlog.typing import FilteringBoundLogger

from peerd.daemon.settings import Settings
from peerd.engine.checkpoint import Checkpoint, open_checkpoint
from peerd.engine.devices import Device, choose_devices
from peerd.engine.loading import EngineOptions, choose_path, footprint, load_engine, stored_footprint
from peerd.engine.text import load_text
from peerd.protocol.engine import Engine, Progress, Text
from peerd.protocol.errors import DoesNotFit, SetupError
from peerd.protocol.model import Blocks, Manifest
from peerd.protocol.placement import cache_budget, spread_blocks
from peerd.protocol.records import Room

Result = TypeVar("Result")

_SHARE_OF_FREE_MEMORY = 0.8
_DRAFT_CACHE_TOKENS = 16384
_TOKENIZER_PROBE = "The 3 naïve foxes didn't jump.\n\tdef f(x): return x**2  # 你好, мир 🙂"


class Loaded(NamedTuple):
    engine: Engine
    cache_bytes: int
    memory: int  # weights and cache
    device: str = "cpu"


def _cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, psutil.cpu_count(logical=False) or usable)


@dataclass(frozen=True)
class Loader:
    settings: Settings
    progress: Progress
    log: FilteringBoundLogger

    async def off_loop(self, work: Callable[[Progress], Result]) -> Result:
        """A cancelled load is not waited for: it gives up at its next report of progress."""

        def report(label: str, done: int, total: int) -> None:
            trio.from_thread.check_cancelled()
            self.progress(label, done, total)

        return await trio.to_thread.run_sync(work, report, abandon_on_cancel=True)

    async def checkpoint(self, expected: Manifest | None) -> Checkpoint:
        model, blocks = self.settings.model, self.settings.blocks
        checkpoint = await self.off_loop(
            lambda report: open_checkpoint(model, expected=expected, progress=report)
        )
        whole = Blocks(0, checkpoint.info.blocks)
        if isinstance(blocks, Blocks) and not whole.covers(blocks):
            raise SetupError(
                f"--blocks cannot be {blocks}: {model} has {whole.end} blocks. Choose within {whole}."
            )
        return checkpoint

    def max_length(self, checkpoint: Checkpoint) -> int:
        return min(self.settings.max_length or checkpoint.info.context, checkpoint.info.context)

    @cached_property
    def _memory(self) -> int:
        """Taken once, before anything is loaded."""
        return self.settings.memory or int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY)

    async def draft(self, model: str, text: Text, max_length: int) -> Loaded:
        return await self.off_loop(lambda report: self._load_draft(model, text, max_length, report))

    def _load_draft(self, model: str, text: Text, max_length: int, report: Progress) -> Loaded:
        checkpoint = open_checkpoint(model, progress=report)
        if load_text(checkpoint).encode(_TOKENIZER_PROBE, first=False) != text.encode(
            _TOKENIZER_PROBE, first=False
        ):
            raise SetupError(
                f"--draft {model} has another tokenizer than {self.settings.model}, so its guesses would "
                "never be right. Use a small model of the same family."
            )
        options = EngineOptions(self.settings.threads or _cores())
        if choose_path(checkpoint, options)[0] == "native":
            options = dataclasses.replace(options, quantize="int8")  # a guess needs speed, not exactness
        blocks, sizes = Blocks(0, checkpoint.info.blocks), footprint(checkpoint, options)
        cache = sizes.cache.size(blocks.count, min(max_length, _DRAFT_CACHE_TOKENS))
        if (memory := sizes.weights(blocks) + cache) > self._memory:
            raise SetupError(
                f"--draft {model} needs {format_size(memory)}, and this peer may use "
                f"{format_size(self._memory)}. Use a smaller draft, or raise --memory."
            )
        left = format_size(self._memory - memory)
        self.log.info("loading the draft", model=model, memory=format_size(memory), left_for_blocks=left)
        engine = load_engine(checkpoint, blocks, options, report)
        if not engine.info.rewinds:
            raise SetupError(f"--draft {model} cannot take back a wrong guess. Use a plain transformer.")
        return Loaded(engine, cache, memory)

    async def spans(self, checkpoint: Checkpoint, held: Sequence[Blocks], spent: int = 0) -> list[Loaded]:
        """One for each device that is needed. `held` are the other peers' spans, and `spent` is used RAM."""
        try:
            return await self.off_loop(lambda report: self._load_spans(checkpoint, held, spent, report))
        except DoesNotFit as error:
            raise DoesNotFit(
                f"{error} --draft takes another {format_size(spent)}." if spent else error
            ) from None

    def _load_spans(
        self, checkpoint: Checkpoint, held: Sequence[Blocks], spent: int, report: Progress
    ) -> list[Loaded]:
        settings = self.settings
        common = EngineOptions(
            settings.threads or _cores(), settings.engine, settings.quantize, settings.cache_dtype
        )
        devices = choose_devices(settings.device, checkpoint, common)
        options = [dataclasses.replace(common, device=device.name) for device in devices]
        rooms = [
            Room(footprint(checkpoint, each), self._memory_on(device, spent))
            for device, each in zip(devices, options, strict=True)
        ]
        cache = (settings.attn_cache_size, self.max_length(checkpoint))
        asked = settings.blocks if isinstance(settings.blocks, Blocks) else None
        spans = spread_blocks(asked, held, rooms, *cache)
        for index, blocks in spans.items():
            cache_budget(blocks, rooms[index].footprint, rooms[index].memory, *cache)
        return [
            self._load_span(checkpoint, blocks, options[index], rooms[index].memory, report)
            for index, blocks in spans.items()
        ]

    def _memory_on(self, device: Device, spent: int) -> int:
        if device.free_bytes is None:
            return self._memory - spent
        memory = min(device.free_bytes, self.settings.memory or device.free_bytes)
        return memory - spent if device.name == "mps" else memory  # whose memory is the machine's

    def _load_span(
        self, checkpoint: Checkpoint, blocks: Blocks, options: EngineOptions, memory: int, report: Progress
    ) -> Loaded:
        path, declined = choose_path(checkpoint, options)
        if declined:
            self.log.warning("not using the native kernel, which is faster", reason=declined)
        sizes = stored_footprint(checkpoint, blocks, options, report)
        weights = sizes.weights(blocks)
        cache = cache_budget(
            blocks, sizes, memory, self.settings.attn_cache_size, self.max_length(checkpoint)
        )
        self.log.info(
            "loading",
            blocks=str(blocks),
            device=options.device,
            path=path,
            quantization=options.quantize,
            weights=format_size(weights),
            cache=format_size(cache),
            threads=options.threads,
        )
        return Loaded(
            load_engine(checkpoint, blocks, options, report), cache, weights + cache, options.device
        )


def fetch_model(model: str, progress: Progress) -> int:
    """Downloads all of a model's weights, for peers on one machine to share. Returns its number of blocks."""
    checkpoint = open_checkpoint(model, progress=progress)
    checkpoint.fetch_weights(progress)
    return checkpoint.info.blocks
