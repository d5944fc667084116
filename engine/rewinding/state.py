"""An engine's cache, with what it takes to bring it back to any position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, Protocol, Self, TypeVar

from peerd.engine.backend import Floats
from peerd.engine.outputs import Outputs
from peerd.engine.rewinding.snapshots import INTERVAL, Snapshots
from peerd.protocol.model import Blocks


class Rewindable(Protocol):
    """A cache that goes back as far as it must, which may be further than it is asked to."""

    def copy_prefix(self, source: Self, length: int) -> int:
        """Returns how many positions it now holds."""

    def truncate(self, length: int) -> int:
        """Likewise."""

    def keep_snapshots(self, lengths: Sequence[int]) -> None:
        """Drops all others. The only one that it may lack is of its present length."""

    def replay(self, position: int, inputs: Floats) -> None:
        """Computes these positions only for what they leave in the cache."""


Cache = TypeVar("Cache", bound=Rewindable)


class State(Generic[Cache]):
    """Of blocks that forget nothing."""

    def __init__(self, blocks: Blocks, cache: Cache) -> None:
        self.blocks, self.cache = blocks, cache

    def copy_prefix(self, source: State[Cache], length: int) -> None:
        self.cache.copy_prefix(source.cache, length)

    def truncate(self, length: int) -> None:
        self.cache.truncate(length)

    def catch_up(self, position: int, most: int) -> int:
        """See `Backend.catch_up`."""
        return 0

    def begin(self, position: int, inputs: Floats, prompt: int) -> None:
        """Comes before the engine computes `inputs` from `position` on."""

    def end(self) -> None:
        """Comes after, unless the engine refused them."""


class ReplayingState(State[Cache]):
    """It holds as many positions as it has inputs. The cache may lag behind them until a step."""

    def __init__(self, blocks: Blocks, cache: Cache, inputs: Outputs, snapshots: Snapshots) -> None:
        super().__init__(blocks, cache)
        self._inputs, self._snapshots = inputs, snapshots
        self._reached = 0  # the length of the cache
        self._replayed = False  # since its last step

    def copy_prefix(self, source: State[Cache], length: int) -> None:
        if not isinstance(source, ReplayingState):
            raise ValueError("the two caches are for different blocks")
        if length > source._inputs.length:
            raise ValueError("the prefix is longer than its source")
        held = min(length, source._reached)
        self._reached = self.cache.copy_prefix(source.cache, held)
        self._inputs.copy_prefix(source._inputs, length)
        self._snapshots = source._snapshots.copy()
        self._snapshots.go_back(source._inputs.length, length, self._reached)

    def truncate(self, length: int) -> None:
        if length < self._inputs.length:
            self._reached = self.cache.truncate(length)
            self._snapshots.go_back(self._inputs.length, length, self._reached)
            self._inputs.truncate(length)

    def catch_up(self, position: int, most: int) -> int:
        if not 0 <= position <= self._inputs.length:
            raise ValueError("a position is negative or leaves a gap in the cache")
        self.truncate(position)
        lacking = position - self._reached
        stop = self._reached + min(lacking, most)
        while (start := self._reached) < stop:
            end = min(stop, start + INTERVAL)
            self._take_snapshot(end, prompt=0, replayed=False)
            self.cache.replay(start, self._inputs.read(start, end))
            self._reached, self._replayed = end, True
        return lacking

    def begin(self, position: int, inputs: Floats, prompt: int) -> None:
        self.catch_up(position, most=position)
        self._take_snapshot(position + len(inputs), prompt, replayed=self._replayed)
        self._inputs.append(inputs)
        self._replayed = False

    def end(self) -> None:
        self._reached = self._inputs.length

    def _take_snapshot(self, end: int, prompt: int, *, replayed: bool) -> None:
        if self._snapshots.before_step(self._reached, end, prompt, replayed=replayed):
            self.cache.keep_snapshots(self._snapshots.lengths)
