"""Shows experts that a checkpoint stacks in one tensor as if each had its own. It holds one at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerd.engine.backend import Weights
from peerd.engine.native.layout import MXFP4, Cut, TensorSlot
from peerd.protocol.errors import SetupError

# An MXFP4 block is this many weights. It is read as its exponent, then its codes.
MXFP4_COLUMNS, MXFP4_BYTES = 32, 17


class Unstacked:
    """`Weights`, in which an MXFP4 matrix has that dtype, and is read as rows of bytes."""

    def __init__(self, weights: Weights, slots: Iterable[TensorSlot]) -> None:
        self._weights, self.config = weights, weights.config
        self._cuts = {slot.name: (slot, slot.cut) for slot in slots if slot.cut and slot.name not in weights}
        self._held: tuple[tuple[str, int], NDArray[Any]] | None = None

    def __contains__(self, name: str) -> bool:
        if name not in self._cuts:
            return name in self._weights
        return all(stack in self._weights for stack in _stacks(*self._cuts[name]))

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Raises `SetupError` if a stack does not have the shape that the config implies."""
        if name not in self._cuts:
            return self._weights.describe(name)
        slot, cut = self._cuts[name]
        for stack, shape in _stacks(slot, cut).items():
            dtype, found = self._weights.describe(stack)
            if tuple(found) != shape:
                raise SetupError(f"{stack} has the shape {tuple(found)}, but config.json implies {shape}")
        return MXFP4 if slot.mxfp4 else dtype, slot.shape

    def read(self, name: str, start: int = 0, end: int | None = None) -> NDArray[Any]:
        if name not in self._cuts:
            return self._weights.read(name, start, end)
        slot, cut = self._cuts[name]
        if self._held is None or self._held[0] != (cut.stack, cut.expert):
            self._held = None
            self._held = (cut.stack, cut.expert), self._read_expert(slot, cut)
        rows = self._held[1]
        own = rows[cut.layer :: cut.layers] if cut.interleaved else np.split(rows, cut.layers)[cut.layer]
        return own[start:end].copy()

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> NDArray[np.uint8]:
        return self._weights.read_bytes(name, start, end)

    def _read_expert(self, slot: TensorSlot, cut: Cut) -> NDArray[Any]:
        if slot.mxfp4:
            exponents, codes = (
                self.read_bytes(stack, cut.expert, cut.expert + 1)[0] for stack in _stacks(slot, cut)
            )
            return np.concatenate([exponents[..., None], codes], axis=-1).reshape(len(codes), -1)
        values: NDArray[Any] = self._weights.read(cut.stack, cut.expert, cut.expert + 1)[0]
        return values.T if cut.interleaved else values


def _stacks(slot: TensorSlot, cut: Cut) -> dict[str, tuple[int, ...]]:
    """The tensors that hold the slot's values, and their shapes."""
    shape = (slot.shape[0] * cut.layers, *slot.shape[1:])
    if slot.mxfp4:
        blocks = (cut.experts, shape[0], shape[1] // MXFP4_COLUMNS)
        return {f"{cut.stack}_scales": blocks, f"{cut.stack}_blocks": (*blocks, MXFP4_BYTES - 1)}
    return {cut.stack: (cut.experts, *(shape[::-1] if cut.interleaved else shape))}
