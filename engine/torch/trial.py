"""Runs a few tokens through a loaded span in several ways, so that no family is ever silently wrong."""

from dataclasses import dataclass

import numpy as np
import structlog
import torch

from peerd.engine.backend import Floats, Segment
from peerd.engine.torch.backend import TorchBackend
from peerd.engine.torch.state import TorchState
from peerd.engine.torch.structure import SplitModel
from peerd.engine.torch.tracing import Unsplittable
from peerd.protocol.model import Blocks

log = structlog.get_logger()

IDS = (1, 2, 3, 4, 5)
CHUNKS = ((0, 2), (2, 4), (4, 5))

# Relative, for each token. Rounding alone gives about 1e-6 and 1e-2, but 16 bits can also tip a router.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.2
PADDING_TOLERANCE = 5e-3  # between calls of one shape, which round alike


def prove_splittable(backend: TorchBackend, split: SplitModel, foreign: torch.Tensor) -> None:
    """`foreign` is the value that stands in for every weight outside the blocks that the span lacks."""
    blocks = backend.info.blocks
    tolerance = FLOAT32_TOLERANCE if foreign.dtype == torch.float32 else HALF_TOLERANCE
    noise = np.random.default_rng(0).standard_normal((len(IDS), split.width), np.float32)
    hidden = noise if blocks.start else None
    foreign.fill_(1)
    (whole,) = backend.forward([_rows(backend.new_state(blocks), hidden, 0, len(IDS))])
    if whole.shape != noise.shape:
        raise Unsplittable("its blocks pass on more than one hidden state")
    if not np.isfinite(whole).all():
        raise Unsplittable("its blocks give values that are not finite")

    # Any use of foreign weights now shows as a difference. NaN alone would not: attention can hide it.
    foreign.fill_(np.nan)
    for index in range(blocks.start, blocks.end):
        block = Blocks(index, index + 1)
        (output,) = backend.forward([_rows(backend.new_state(block), hidden, 0, len(IDS))])
        if split.designs.index(split.designs[index], blocks.start) == index:
            _try_block(_BlockTrial(backend, block, hidden), output, tolerance)
        hidden = output
    if not _close(output, whole, tolerance):
        raise Unsplittable("its blocks give other numbers when run apart")
    if blocks.end == split.blocks and not np.isfinite(backend.logits(whole[-1:])).all():
        raise Unsplittable("its head needs weights from outside it, or holds broken ones")


def _try_block(trial: "_BlockTrial", expected: Floats, tolerance: float) -> None:
    backend = trial.backend
    if not backend.stepwise and trial.chunks_forget_state():
        backend.stepwise = True
        log.warning("this family continues a prompt only token by token, so long prompts will be slow")
    state = backend.new_state(trial.block)
    chunks = [backend.forward([_rows(state, trial.hidden, *chunk)])[0] for chunk in CHUNKS]
    if not _close(np.concatenate(chunks), expected, tolerance):
        raise Unsplittable("its blocks give other numbers when run apart, in chunks")
    if backend.pads and not trial.pads(expected[1:2], tolerance):
        backend.pads = False
        log.warning("this family cannot pad, so only sessions at equal positions will be batched")


@dataclass(frozen=True)
class _BlockTrial:
    """Looks for faults that can be smaller than 16-bit rounding, in ways that it cannot hide."""

    backend: TorchBackend
    block: Blocks
    hidden: Floats | None

    def chunks_forget_state(self) -> bool:
        """Some recurrent families read their state only for a single token. NaN in it must show."""
        for name in self._filled(2).recurrent.get(self.block.start, ()):
            state = self._filled(2)
            tensors = state.recurrent[self.block.start]
            tensors[name] = tensors[name] * np.nan
            if np.isfinite(self.backend.forward([_rows(state, self.hidden, 2, 4)])[0]).all():
                return True
        return False

    def pads(self, expected: Floats, tolerance: float) -> bool:
        """A short session must give the same whatever the length of the one beside it."""
        try:
            near, far = self._beside(2), self._beside(4)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        return _close(near, far, min(tolerance, PADDING_TOLERANCE)) and _close(far, expected, tolerance)

    def _beside(self, length: int) -> Floats:
        batch = [_rows(self._filled(held), self.hidden, held, held + 1) for held in (1, length)]
        return self.backend.forward(batch)[0]

    def _filled(self, length: int) -> TorchState:
        state = self.backend.new_state(self.block)
        self.backend.forward([_rows(state, self.hidden, 0, length)])
        return state


def _rows(state: TorchState, hidden: Floats | None, start: int, end: int) -> Segment:
    return Segment(state, start, IDS[start:end], None if hidden is None else hidden[start:end])


def _close(actual: Floats, expected: Floats, tolerance: float) -> bool:
    errors = np.linalg.norm(actual - expected, axis=1)
    return bool((errors <= tolerance * np.linalg.norm(expected, axis=1)).all())
