"""What a leg keeps of a sequence, and the most memory that this takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from peerd.engine.rewinding.snapshots import INTERVAL, LONGEST_WINDOW, RECURRENT_SNAPSHOTS, WINDOW_SNAPSHOTS
from peerd.protocol import limits
from peerd.protocol.model import CacheShape, CacheTerm


class BlockState(NamedTuple):
    position_bytes: int
    window: int  # how many positions a token reads
    recurrent_bytes: int


class Keeping(NamedTuple):
    """How one leg keeps a sequence. With snapshots, it also keeps its inputs."""

    snapshots: int = 0
    window: int = 0  # blocks with up to this window forget what lies behind it
    pages: int = 0  # and hold this many pages


@dataclass(frozen=True, slots=True)
class CacheSizes:
    blocks: Sequence[BlockState]  # all of the model's
    row_bytes: int  # of a position's input, and of its output
    page: int

    def keeping(self, start: int, end: int) -> Keeping:
        """A leg forgets only if that saves more than its inputs take, or it keeps them anyway."""
        blocks = self.blocks[start:end]
        windowed = [block for block in blocks if block.window <= LONGEST_WINDOW]
        recurrent = any(block.recurrent_bytes for block in blocks)
        if sum(block.position_bytes for block in windowed) <= (0 if recurrent else self.row_bytes):
            return Keeping(RECURRENT_SNAPSHOTS if recurrent else 0)
        window = max(block.window for block in windowed)
        pages = WINDOW_SNAPSHOTS * self._pages(window) + self._pages(window + limits.TURN_TOKENS)
        return Keeping(WINDOW_SNAPSHOTS, window, pages)

    def shape(self) -> CacheShape:
        whole = self.keeping(0, len(self.blocks))
        full = [block.position_bytes * (block.window > whole.window) for block in self.blocks]
        windowed = [block.position_bytes * (block.window <= whole.window) for block in self.blocks]
        recurrent = [block.recurrent_bytes for block in self.blocks]
        terms = [
            *CacheTerm.bounding(full),
            *CacheTerm.bounding(windowed, whole.pages * self.page),
            *CacheTerm.bounding(recurrent, 1),
            *CacheTerm.bounding([-(-size // INTERVAL) for size in recurrent], RECURRENT_SNAPSHOTS * INTERVAL),
        ]
        if whole.snapshots:
            # It also covers the windowed blocks of a leg that keeps no inputs, and forgets nothing.
            terms.append(CacheTerm(self.row_bytes, blocks=1, period=len(self.blocks)))
        # A block's share of the inputs is enough for any leg that keeps them.
        largest = max(
            block.position_bytes + (self.row_bytes if block.recurrent_bytes else min(self.row_bytes, size))
            for block, size in zip(self.blocks, windowed, strict=True)
        )
        return CacheShape(
            block_bytes=largest,
            output_bytes=self.row_bytes,
            page=self.page,
            state_bytes=max(recurrent) * (1 + RECURRENT_SNAPSHOTS),
            terms=tuple(terms) if whole.snapshots or len(set(full)) > 1 else (),
        )

    def _pages(self, positions: int) -> int:
        """They may begin anywhere in a page."""
        return -(-positions // self.page) + 1
