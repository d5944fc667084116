"""What a leg keeps of a sequence, and the most memory that this takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from peerd.engine.native.caches.snapshots import INTERVAL
from peerd.protocol import limits
from peerd.protocol.model import CacheShape, CacheTerm

_RECURRENT_SNAPSHOTS = 4
# Each is a whole window, so more would undo the saving.
_WINDOW_SNAPSHOTS = 2
# With its snapshots, a longer window would hardly ever have anything to forget.
_LONGEST_WINDOW = 8192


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
        windowed = [block for block in blocks if block.window <= _LONGEST_WINDOW]
        recurrent = any(block.recurrent_bytes for block in blocks)
        if sum(block.position_bytes for block in windowed) <= (0 if recurrent else self.row_bytes):
            return Keeping(_RECURRENT_SNAPSHOTS if recurrent else 0)
        window = max(block.window for block in windowed)
        pages = _WINDOW_SNAPSHOTS * self._pages(window) + self._pages(window + limits.TURN_TOKENS)
        return Keeping(_WINDOW_SNAPSHOTS, window, pages)

    def shape(self) -> CacheShape:
        whole = self.keeping(0, len(self.blocks))
        full = [block.position_bytes * (block.window > whole.window) for block in self.blocks]
        windowed = [block.position_bytes * (block.window <= whole.window) for block in self.blocks]
        recurrent = [block.recurrent_bytes for block in self.blocks]
        terms = [
            *_terms(full),
            *_terms(windowed, whole.pages * self.page),
            *_terms(recurrent, 1),
            *_terms([-(-size // INTERVAL) for size in recurrent], _RECURRENT_SNAPSHOTS * INTERVAL),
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
            state_bytes=max(recurrent) * (1 + _RECURRENT_SNAPSHOTS),
            terms=tuple(terms) if whole.snapshots or len(set(full)) > 1 else (),
        )

    def _pages(self, positions: int) -> int:
        """They may begin anywhere in a page."""
        return -(-positions // self.page) + 1


def _terms(sizes: Sequence[int], positions: int | None = None) -> Iterator[CacheTerm]:
    """One for each size that blocks have, with the period that overstates it least."""
    counts = range(1, len(sizes) + 1)
    for size in sorted(set(sizes) - {0}):
        before = list(accumulate((each == size for each in sizes), initial=0))
        most = [
            max(end - start for start, end in zip(before, before[count:], strict=False)) for count in counts
        ]
        terms = (CacheTerm(size, blocks, period, positions) for period, blocks in enumerate(most, 1))
        yield min(terms, key=lambda term: sum(map(term.among, counts)))
