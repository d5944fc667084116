"""A kernel's cache, with what it takes to bring it back to any position."""

from __future__ import annotations

from peerd.engine.backend import Floats
from peerd.engine.native import extension
from peerd.engine.native.caches.snapshots import INTERVAL, Snapshots
from peerd.engine.outputs import Outputs
from peerd.protocol.model import Blocks


class NativeState:
    """Of blocks that forget nothing."""

    def __init__(self, model: extension.kernel.Model, blocks: Blocks, cache: extension.kernel.Cache) -> None:
        self.blocks, self.cache = blocks, cache
        self._model = model

    def copy_prefix(self, source: NativeState, length: int) -> None:
        extension.kernel.copy_prefix(self._model, source.cache, self.cache, length)

    def truncate(self, length: int) -> None:
        extension.kernel.truncate(self._model, self.cache, length)

    def catch_up(self, position: int, most: int) -> int:
        """See `Backend.catch_up`."""
        return 0

    def begin(self, position: int, inputs: Floats, prompt: int) -> None:
        """Comes before the kernel computes `inputs` from `position` on."""

    def end(self) -> None:
        """Comes after, unless the kernel refused them."""


class ReplayingState(NativeState):
    """It holds as many positions as it has inputs. The kernel's cache may lag behind them until a step."""

    def __init__(
        self,
        model: extension.kernel.Model,
        blocks: Blocks,
        cache: extension.kernel.Cache,
        inputs: Outputs,
        snapshots: Snapshots,
    ) -> None:
        super().__init__(model, blocks, cache)
        self._inputs, self._snapshots = inputs, snapshots
        self._reached = 0  # the length of the kernel's cache
        self._replayed = False  # since its last step

    def copy_prefix(self, source: NativeState, length: int) -> None:
        if not isinstance(source, ReplayingState):
            raise ValueError("the two caches are for different blocks")
        if length > source._inputs.length:
            raise ValueError("the prefix is longer than its source")
        held = min(length, source._reached)
        self._reached = extension.kernel.copy_prefix(self._model, source.cache, self.cache, held)
        self._inputs.copy_prefix(source._inputs, length)
        self._snapshots = source._snapshots.copy()
        self._snapshots.go_back(source._inputs.length, length, self._reached)

    def truncate(self, length: int) -> None:
        if length < self._inputs.length:
            self._reached = extension.kernel.truncate(self._model, self.cache, length)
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
            sequence = self.cache, start, end - start
            extension.kernel.forward(self._model, (sequence,), self._inputs.read(start, end).copy())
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
            extension.kernel.keep_snapshots(self._model, self.cache, tuple(self._snapshots.lengths))
