"""One sequence's part of llama.cpp's cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import llama_cpp

from peerd.engine.backend import Floats
from peerd.engine.llamacpp.inside.context import Context, Rows
from peerd.engine.llamacpp.inside.library import LlamaError
from peerd.engine.llamacpp.inside.survey import Survey


class SequenceCache:
    """A `Rewindable`. Its owner adds to `length` what it computes."""

    def __init__(
        self, context: Context, survey: Survey, slot: int, compute: Callable[[Rows, Floats], None]
    ) -> None:
        self.slot, self.length = slot, 0
        self._context, self._survey, self._compute = context, survey, compute
        self._snapshots: dict[int, Any] = {}

    def copy_prefix(self, source: SequenceCache, length: int) -> int:
        self.truncate(0)
        if source.length:
            llama_cpp.llama_memory_seq_cp(self._context.memory, source.slot, self.slot, -1, -1)
            if self._survey.window:  # llama.cpp never reuses a cell that two sequences share
                self._context.restore_partial(self.slot, self._context.save_partial(source.slot))
        self.length, self._snapshots = source.length, dict(source._snapshots)
        return self.truncate(length)

    def truncate(self, length: int) -> int:
        if length >= self.length:
            return self.length
        if length and not self._still_holds(length):
            length = max((each for each in self._snapshots if each <= length), default=0)
            if length:
                self._context.restore_partial(self.slot, self._snapshots[length])
        if not self._context.remove(self.slot, length):
            raise LlamaError(f"llama.cpp could not go back to position {length}")
        self.length = length
        self._snapshots = {each: data for each, data in self._snapshots.items() if each <= length}
        return length

    def keep_snapshots(self, lengths: Sequence[int]) -> None:
        self._snapshots = {each: data for each, data in self._snapshots.items() if each in lengths}
        if self.length in lengths and self.length not in self._snapshots:
            self._snapshots[self.length] = self._context.save_partial(self.slot)

    def replay(self, position: int, inputs: Floats) -> None:
        self._compute(Rows(self.slot, position, len(inputs)), inputs.copy())
        self.length = position + len(inputs)

    def _still_holds(self, length: int) -> bool:
        """All that the token at this position reads. Other sequences take cells that a window has left."""
        if self._survey.recurrent:
            return False
        earliest: int = llama_cpp.llama_memory_seq_pos_min(self._context.memory, self.slot)
        return not self._survey.window or earliest <= max(0, length - self._survey.window + 1)
