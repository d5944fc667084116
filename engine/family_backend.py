"""Runs part of a model through its family's own `forward`, which builds the masks and positions.

Every block is called through a gate. The gates skip the blocks before a leg, hand the first one its
input, and leave the call after the last.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicLayer

from peerd.engine.backend import Floats, Rows
from peerd.engine.family import Family, Leave
from peerd.engine.weights import Safetensors
from peerd.protocol.engine import EngineInfo, Progress
from peerd.protocol.model import Blocks

TRIAL_IDS: Sequence[int] = (1, 2, 3, 4)
TRIAL_TOLERANCE = 1e-3  # relative; rounding alone gives about 1e-6


@dataclass(frozen=True, slots=True)
class FamilyState:
    blocks: Blocks
    layers: list[Any]  # one DynamicLayer for each of `blocks`
    cache: Cache


class FamilyBackend:
    def __init__(self, family: Family, model: Any, blocks: Blocks) -> None:
        self.width = family.width
        self._family = family
        self._model = model
        self._running: Blocks | None = None  # None while only the head is wanted
        self._inputs: torch.Tensor | None = None
        stack = model.get_submodule(family.stack)
        self._returns_tuple = self._block_returns_tuple(stack, blocks.start)
        for index, block in enumerate(stack):
            block.forward = functools.partial(self._gate, index, block.forward)
        cache = family.cache_shape(self._prove_splittable(blocks))
        self.info = EngineInfo(blocks, "transformers", "none", "transformers-float32", True, cache)

    @classmethod
    def load(
        cls, family: Family, weights: Safetensors, blocks: Blocks, threads: int, progress: Progress
    ) -> "FamilyBackend":
        torch.set_num_threads(threads)
        model = family.load(weights, blocks, progress)
        with family.refusing():
            return cls(family, model, blocks)

    def new_state(self, blocks: Blocks) -> FamilyState:
        # Sliding layers keep every position too, so that they can go back. Their masks apply the window.
        layers: list[Any] = [DynamicLayer() for _ in range(blocks.count)]
        # Families read the past length from block 0, so foreign slots point at a layer of ours.
        slots = [layers[0]] * self._family.blocks
        slots[blocks.start : blocks.end] = layers
        return FamilyState(blocks, layers, Cache(layers=slots))

    @torch.inference_mode()
    def copy_prefix(self, source: FamilyState, target: FamilyState, length: int) -> None:
        if length:
            for old, new in zip(source.layers, target.layers, strict=True):
                new.update(old.keys[..., :length, :], old.values[..., :length, :])

    @torch.inference_mode()
    def truncate(self, state: FamilyState, length: int) -> None:
        for layer in state.layers:
            if layer.get_seq_length() > length:
                # Copied, since a view would keep the memory of the rest.
                keys, values = layer.keys[..., :length, :], layer.values[..., :length, :]
                layer.reset()
                if length:
                    layer.update(keys, values)

    def forward(self, batch: Sequence[Rows]) -> list[Floats]:
        return [self._forward(rows) for rows in batch]

    @torch.inference_mode()
    def logits(self, hidden: Floats) -> Floats:
        # The whole model with no block running, so that its own norm, scaling and soft caps apply.
        self._running, self._inputs = None, torch.tensor(hidden)[:, None]
        ids = torch.zeros((len(hidden), 1), dtype=torch.long)
        logits: Floats = self._model(input_ids=ids, use_cache=False, return_dict=True).logits[:, 0].numpy()
        return logits

    @torch.inference_mode()
    def _forward(self, rows: Rows) -> Floats:
        state: FamilyState = rows.state
        self.truncate(state, rows.position)
        self._running = state.blocks
        self._inputs = None if rows.hidden is None else torch.tensor(rows.hidden)[None]
        output = self._until_leave(input_ids=torch.tensor([rows.ids]), cache=state.cache, use_cache=True)
        hidden: Floats = (output[0] if self._returns_tuple else output)[0].numpy()
        return hidden

    def _until_leave(self, **arguments: Any) -> Any:
        try:
            self._model(**arguments)
        except Leave as leave:
            return leave.output
        raise self._family.refusal("it does not run all of its blocks")

    def _gate(self, index: int, block: Callable[..., Any], hidden: Any, *rest: Any, **options: Any) -> Any:
        running = self._running
        if running is None or index < running.start:
            skipped = self._inputs if running is None else hidden
            return (skipped,) if self._returns_tuple else skipped
        if index == running.start and self._inputs is not None:
            hidden = self._inputs
        output = block(hidden, *rest, **options)
        if index == running.end - 1:
            raise Leave(output)
        return output

    @torch.inference_mode()
    def _block_returns_tuple(self, stack: Any, owned: int) -> bool:
        """Runs one of our blocks in the first block's place, to see what a skipped block must return."""
        first, block = stack[0].forward, stack[owned].forward

        def leave(*arguments: Any, **options: Any) -> None:
            raise Leave(block(*arguments, **options))

        stack[0].forward = leave
        output = self._until_leave(input_ids=torch.tensor([TRIAL_IDS]), use_cache=False)
        stack[0].forward = first
        return isinstance(output, tuple | list)

    def _prove_splittable(self, blocks: Blocks) -> int:
        """Checks that the span run whole equals it run block by block, in chunks.

        Returns the bytes that a block caches for one position.
        """
        count = len(TRIAL_IDS)
        noise = np.random.default_rng(0).standard_normal((count, self.width), np.float32)
        hidden = noise if blocks.start else None
        state = self.new_state(blocks)
        self._family.stand_in.fill_(1)
        whole = self._forward(Rows(state, 0, TRIAL_IDS, hidden))
        if whole.shape != noise.shape or any(layer.get_seq_length() != count for layer in state.layers):
            raise self._family.refusal("its blocks do not each keep one cache and pass on one hidden state")
        if not np.isfinite(whole).all():
            raise self._family.refusal("its blocks give values that are not finite")
        # Any use of foreign weights now shows as a difference. NaN alone would not: attention can hide it.
        self._family.stand_in.fill_(np.nan)
        for index in range(blocks.start, blocks.end):
            single = self.new_state(Blocks(index, index + 1))
            chunks = [
                Rows(single, start, TRIAL_IDS[start:end], None if hidden is None else hidden[start:end])
                for start, end in ((0, count - 1), (count - 1, count))
            ]
            hidden = np.concatenate(self.forward(chunks))
        assert hidden is not None
        if not np.linalg.norm(hidden - whole) <= TRIAL_TOLERANCE * np.linalg.norm(whole):
            raise self._family.refusal("its blocks give other numbers when run apart, or in chunks")
        if blocks.end == self._family.blocks and not np.isfinite(self.logits(whole[-1:])).all():
            raise self._family.refusal("its head needs weights from outside it, or holds broken ones")
        return max(int(layer.keys.nbytes + layer.values.nbytes) for layer in state.layers) // count
