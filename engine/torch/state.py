"""One leg's cache: keys and values that are written in place, and the states of recurrent blocks."""

from dataclasses import dataclass, field

import torch

from peerd.protocol.model import Blocks

# By block, then by kind ("conv" or "recurrent") and number. Replaced at each step, never changed.
Recurrent = dict[int, dict[tuple[str, int], torch.Tensor]]
KeysValues = tuple[torch.Tensor, torch.Tensor]  # each [1, heads, capacity, width]


@dataclass(eq=False, slots=True)
class TorchState:
    """Sliding blocks keep every position too, so that they can go back.

    Recurrent blocks can undo only their last step, which lets the works of a failed batch run again.
    """

    blocks: Blocks
    page: int
    adapter: str | None = None
    length: int = 0
    room: int = 0  # the positions to allocate at the next write, so that later ones move nothing
    attention: dict[int, KeysValues] = field(default_factory=dict)
    recurrent: Recurrent = field(default_factory=dict)
    before_last_step: tuple[int, Recurrent] | None = None

    def write(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        """Stores the positions that follow `length`, and returns views of all up to their end."""
        end = self.length + keys.shape[2]
        stored = self._fitted(
            self.attention.get(block, (keys, values)), max(end, self.room), fresh=block not in self.attention
        )
        self.attention[block] = stored
        stored[0][:, :, self.length : end] = keys
        stored[1][:, :, self.length : end] = values
        return stored[0][:, :, :end], stored[1][:, :, :end]

    def advance(self, count: int, recurrent: Recurrent) -> None:
        self.before_last_step = self.length, self.recurrent
        self.length += count
        self.recurrent = recurrent

    def rewind(self, length: int) -> None:
        self.length, self.recurrent, self.before_last_step = length, self._recurrent_at(length), None

    def truncate(self, length: int) -> None:
        if length < self.length:
            self.rewind(length)
        for block, stored in self.attention.items():
            self.attention[block] = self._fitted(stored, self.length, fresh=False)

    def copy_prefix(self, source: "TorchState", length: int) -> None:
        self.length, self.recurrent = length, source._recurrent_at(length)
        for block, stored in source.attention.items():
            self.attention[block] = self._fitted(stored, length, fresh=True)

    def _recurrent_at(self, length: int) -> Recurrent:
        if not length:
            return {}
        if length == self.length or not self.recurrent:
            return self.recurrent
        if self.before_last_step and self.before_last_step[0] == length:
            return self.before_last_step[1]
        raise ValueError(f"a recurrent cache of {self.length} positions cannot go back to {length}")

    def _fitted(self, stored: KeysValues, positions: int, *, fresh: bool) -> KeysValues:
        """Room for `positions` in whole pages, holding the first `length` of `stored`."""
        capacity = positions + -positions % self.page
        if stored[0].shape[2] == capacity and not fresh:
            return stored
        keys, values = (old.new_empty((1, old.shape[1], capacity, old.shape[3])) for old in stored)
        keys[:, :, : self.length] = stored[0][:, :, : self.length]
        values[:, :, : self.length] = stored[1][:, :, : self.length]
        return keys, values
