"""Loads a peer's model off the loop: first what describes it, then the span that fits."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import psutil
import trio
from humanfriendly import format_size
from structlog.typing import FilteringBoundLogger

from peerd.daemon.settings import Settings
from peerd.engine.checkpoint import Checkpoint, open_checkpoint
from peerd.engine.loading import EngineOptions, choose_path, footprint, load_engine
from peerd.protocol.engine import Engine, Progress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, Manifest
from peerd.protocol.placement import cache_budget, choose_blocks

Result = TypeVar("Result")

_SHARE_OF_FREE_MEMORY = 0.8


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

    async def span(self, checkpoint: Checkpoint, held: Sequence[Blocks]) -> tuple[Engine, int]:
        """The engine, and its cache's budget. `held` are the other peers' spans."""
        return await self.off_loop(lambda report: self._load_span(checkpoint, held, report))

    def _load_span(
        self, checkpoint: Checkpoint, held: Sequence[Blocks], report: Progress
    ) -> tuple[Engine, int]:
        settings = self.settings
        options = EngineOptions(settings.threads or _cores(), settings.engine)
        path, declined = choose_path(checkpoint, options)
        if declined:
            self.log.warning("not using the native kernel, which is faster", reason=declined)
        sizes = footprint(checkpoint, options)
        memory = settings.memory or int(psutil.virtual_memory().available * _SHARE_OF_FREE_MEMORY)
        room = (sizes, memory, settings.attn_cache_size, self.max_length(checkpoint))
        blocks = settings.blocks if isinstance(settings.blocks, Blocks) else choose_blocks(held, *room)
        cache = cache_budget(blocks, *room)
        self.log.info(
            "loading",
            blocks=str(blocks),
            path=path,
            weights=format_size(sizes.weights(blocks)),
            cache=format_size(cache),
            threads=options.threads,
        )
        return load_engine(checkpoint, blocks, options, report), cache


def fetch_model(model: str, progress: Progress) -> int:
    """Downloads all of a model's weights, for peers on one machine to share. Returns its number of blocks."""
    checkpoint = open_checkpoint(model, progress=progress)
    checkpoint.fetch_weights(progress)
    return checkpoint.info.blocks
