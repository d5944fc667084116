"""Gradients in the kernel: cuts each stage of `src/span/backward.h` into calls that are short enough."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from peerd.engine.backend import Floats
from peerd.engine.gradients import Costs, Sliced
from peerd.engine.native import extension
from peerd.engine.native.layout import Layout, PartLayout
from peerd.protocol.model import Blocks

# What a run of a block's stages does.
_RECORD, _OUTPUT, _BACK = range(3)

# A call gets about this many multiply-adds, as long as its rows repay the unpacking of each weight.
_CALL_MULTIPLIES = 4 << 30
_FEWEST_ROWS, _MOST_ROWS = 48, 384


class NativeGradients:
    def __init__(self, model: extension.kernel.Model, layout: Layout, blocks: Blocks) -> None:
        self.model = model
        self.parts = layout.parts(blocks)
        self.first_block = blocks.start
        record, token, fixed = extension.kernel.backward_bytes(model)
        page = extension.kernel.page_positions()
        self.costs = Costs(layout.model.width, record, token - (-fixed // page), page)

    def new_tape(self, lengths: Sequence[int]) -> NativeTape:
        return NativeTape(self, lengths)


class NativeTape:
    def __init__(self, span: NativeGradients, lengths: Sequence[int]) -> None:
        self._span = span
        self._backward = extension.kernel.new_backward(span.model, tuple(lengths))
        self._rows = sum(lengths)
        calls = -(-self._rows // _rows_per_call(span.parts, max(lengths)))
        self._cuts = [self._rows * call // calls for call in range(calls + 1)]

    def record(self, block: int, hidden: Floats) -> Sliced[Floats]:
        record = np.empty((self._rows, self._span.costs.record // 4), np.float32)
        yield from self._run(_RECORD, block, record, np.require(hidden, np.float32, ("C", "A", "W")))
        return record

    def output(self, block: int, record: Floats) -> Sliced[Floats]:
        output = np.empty((self._rows, self._span.costs.width), np.float32)
        yield from self._run(_OUTPUT, block, record, output)
        return output

    def gradient(self, block: int, record: Floats, gradient: Floats) -> Sliced[Floats]:
        gradient = gradient.copy()
        yield from self._run(_BACK, block, record, gradient)
        return gradient

    def _run(self, purpose: int, block: int, record: Floats, hidden: Floats) -> Sliced[None]:
        block -= self._span.first_block
        bounds = (0, *extension.kernel.backward_stages(self._span.model, block))
        for stage in range(bounds[purpose], bounds[purpose + 1]):
            for first, end in pairwise(self._cuts):
                extension.kernel.run_stage(self._backward, stage, block, record, hidden, first, end)
                yield


def _rows_per_call(parts: Sequence[PartLayout], longest: int) -> int:
    """A stage takes at most a part's layers, or twice its look at earlier positions."""
    dearest = max(max(part.operations, 2 * part.operations_per_position * longest) for part in parts)
    return min(max(_FEWEST_ROWS, _CALL_MULTIPLIES // dearest), _MOST_ROWS)
