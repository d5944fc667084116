"""Takes a gradient back through blocks within a budget, by computing again what it cannot keep."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from peerd.engine.finite import all_finite
from peerd.protocol.model import Blocks, CacheShape

# Other calls get their turn once a slice has taken this long.
SLICE_SECONDS = 0.05

# The gradients in and out, a block's output, and the result as bytes.
_LOOSE_ARRAYS = 4

_Floats = NDArray[np.float32]
_Result = TypeVar("_Result")

# Yields wherever other calls may run, or it may be dropped.
Sliced = Generator[None, None, _Result]

# One block's activations. Only its tape looks inside; dropping it frees it.
Record = Any


class Tape(Protocol):
    """Takes one call's sequences through a block at a time. It changes no array that it is given."""

    def record(self, block: int, hidden: _Floats) -> Sliced[Record]: ...

    def output(self, block: int, record: Record) -> Sliced[_Floats]: ...

    def gradient(self, block: int, record: Record, gradient: _Floats) -> Sliced[_Floats]:
        """That of the block's input, from that of its output. It uses up the record."""


@dataclass(frozen=True, slots=True)
class Costs:
    """In bytes for each token, of which at least a `page` is counted."""

    width: int
    record: int
    working: int  # what a tape takes beside its records
    page: int

    @property
    def least(self) -> CacheShape:
        """Each block's input, and one record at a time."""
        row = 4 * self.width
        return CacheShape(row, self.record + self.working + _LOOSE_ARRAYS * row, self.page)

    def ample(self, blocks: int, tokens: int) -> int:
        return self.least.size(blocks, tokens) + (blocks - 1) * self.record * tokens

    def records_within(self, budget: int, blocks: int, tokens: int) -> int:
        least = self.least.size(blocks, tokens)
        if budget < least:
            raise ValueError(f"{tokens} tokens need {least} bytes to go back through, not {budget}")
        return min(blocks, 1 + (budget - least) // (self.record * tokens))


class Gradients(Protocol):
    @property
    def costs(self) -> Costs: ...

    def new_tape(self, lengths: Sequence[int]) -> Tape: ...


def through_blocks(
    tape: Tape, blocks: Blocks, records: int, hidden: _Floats, gradient: _Floats
) -> Sliced[_Floats]:
    """Keeps the records of the last blocks, and only the inputs of those before them."""
    inputs: list[_Floats] = []
    kept: list[Record] = []
    for block in range(blocks.start, blocks.end):
        kept.append((yield from tape.record(block, hidden)))
        if block == blocks.end - 1:
            break
        output = yield from tape.output(block, kept[-1])
        if not all_finite(output):
            raise FloatingPointError(f"block {block} gave values that are not finite")
        if block < blocks.end - records:
            kept.pop()
            inputs.append(hidden)
        hidden = output
    for block in reversed(range(blocks.start, blocks.end)):
        if not kept:
            kept.append((yield from tape.record(block, inputs.pop())))
        gradient = yield from tape.gradient(block, kept.pop(), gradient)
        if not all_finite(gradient):
            raise FloatingPointError(f"block {block} gave gradients that are not finite")
    return gradient


def in_slices(steps: Sliced[_Result]) -> Sliced[_Result]:
    """Joins steps that are too short to be worth a turn of their own."""
    started = time.perf_counter()
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: _Result = end.value
            return result
        if time.perf_counter() - started >= SLICE_SECONDS:
            yield
            started = time.perf_counter()
