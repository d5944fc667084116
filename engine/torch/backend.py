"""Runs part of a model through its family's own `forward`, which builds the masks and positions.

Every block is called through a gate. The gates skip the blocks before a leg, hand the first one its
input, and leave the call after the last.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from peerd.engine.backend import Factors, Floats, Segment
from peerd.engine.torch.adapters import Patch, applied, place
from peerd.engine.torch.backward import Differentiable, TorchGradients, try_gradients
from peerd.engine.torch.cache import BatchCache
from peerd.engine.torch.numerics import Numerics, dtype_name
from peerd.engine.torch.state import TorchState
from peerd.engine.torch.structure import SplitModel
from peerd.engine.torch.tracing import Leave, Unsplittable
from peerd.protocol.engine import EngineInfo
from peerd.protocol.model import Blocks

# A call may pad its sessions to this many positions more than twice what they hold.
PADDING_POSITIONS = 8192


class TorchBackend:
    outage = None

    def __init__(self, split: SplitModel, model: Any, blocks: Blocks, numerics: Numerics) -> None:
        self.width = split.width
        self.pads = True  # whether sessions at unequal positions may share a call
        self.stepwise = False  # whether a cache that is not empty must take its tokens one at a time
        self.gradients: TorchGradients | None = None
        self._split = split
        self._model = model
        self._numerics = numerics
        self._running: Blocks | None = None  # None while only the head is wanted
        self._inputs: torch.Tensor | None = None
        self._cache: BatchCache | None = None
        self._adapters: dict[str | None, list[Patch]] = {None: []}
        stack = model.get_submodule(split.stack)
        output = self._sample_output(stack, blocks.start)
        # What a skipped block must return beside the hidden state. None if blocks return that alone.
        self._extras = [None] * (len(output) - 1) if isinstance(output, tuple | list) else None
        self._dtype = self._hidden_of(output).dtype  # float32 in families that keep a wider residual
        for index, block in enumerate(stack):
            block.forward = functools.partial(self._gate, index, block.forward)
        self.info = EngineInfo(
            blocks,
            "transformers",
            numerics.quantize,
            numerics.precision,
            split.rewinds,
            split.cache_shape(numerics),
            dtype=dtype_name(self._dtype),
        )

    def offer_gradients(self) -> None:
        span = Differentiable(self._split, self._numerics, self._dtype, self._run_block)
        if gradients := try_gradients(span, self.info.blocks, self._model):
            self.gradients = gradients
            self.info = msgspec.structs.replace(self.info, backward=gradients.costs.least)

    def add_adapter(self, digest: str, factors: Mapping[str, Factors]) -> None:
        self._adapters[digest] = place(self._model, factors, self._numerics.device)

    def new_state(self, blocks: Blocks, adapter: str | None = None) -> TorchState:
        return TorchState(blocks, self._numerics.page, adapter)

    @torch.inference_mode()
    def copy_prefix(self, source: TorchState, target: TorchState, length: int) -> None:
        target.copy_prefix(source, length)

    @torch.inference_mode()
    def truncate(self, state: TorchState, length: int) -> None:
        state.truncate(length)

    def catch_up(self, state: TorchState, position: int, most: int) -> int:
        return 0

    @torch.inference_mode()
    def forward(self, batch: Sequence[Segment]) -> list[Floats]:
        for segment in batch:
            segment.state.rewind(segment.position)
            segment.state.room = segment.room
        outputs: dict[int, Floats] = {}
        for call in self._calls(batch):
            together = [batch[index] for index in call]
            run = self._forward_stepwise if self.stepwise and together[0].position else self._forward
            with applied(self._adapters[together[0].state.adapter]):
                outputs.update(zip(call, run(together), strict=True))
        return [outputs[index] for index in range(len(batch))]

    @torch.inference_mode()
    def logits(self, hidden: Floats) -> Floats:
        # The whole model with no block running, so that its own norm, scaling and soft caps apply.
        self._running, self._inputs = None, self._to_device(hidden[:, None])
        ids = torch.zeros((len(hidden), 1), dtype=torch.long, device=self._numerics.device)
        return _to_floats(self._model(input_ids=ids, use_cache=False, return_dict=True).logits[:, 0])

    def close(self) -> None:
        """Dropping it frees all."""

    def _calls(self, batch: Sequence[Segment]) -> Iterator[list[int]]:
        """Which segments share each call: those of the same blocks, adapter and number of tokens."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, segment in sorted(enumerate(batch), key=lambda item: item[1].position):
            start = bool(segment.position) if self.pads else segment.position
            alike[
                segment.state.blocks, segment.state.adapter, len(segment.ids), start, segment.hidden is None
            ].append(index)
        for indices in alike.values():
            call: list[int] = []
            held = 0
            for index in indices:
                position = batch[index].position
                if position * (len(call) + 1) > 2 * (held + position) + PADDING_POSITIONS:
                    yield call
                    call, held = [], 0
                call.append(index)
                held += position
            yield call

    def _forward(self, batch: Sequence[Segment]) -> Floats:
        states: list[TorchState] = [segment.state for segment in batch]
        inputs = [segment.hidden for segment in batch if segment.hidden is not None]
        self._running = states[0].blocks
        self._inputs = self._to_device(np.stack(inputs)) if inputs else None
        ids = torch.tensor([segment.ids for segment in batch], device=self._numerics.device)
        cache = self._cache = BatchCache(self._split.kinds, states)
        try:
            output = self._until_leave(input_ids=ids, cache=cache, use_cache=True, **self._padding(batch))
        finally:
            self._cache = None
        hidden = _to_floats(self._hidden_of(output))
        for row, state in enumerate(states):
            state.advance(ids.shape[1], cache.recurrent(row))
        return hidden

    def _forward_stepwise(self, batch: Sequence[Segment]) -> Floats:
        starts = [(segment.position, segment.state.recurrent) for segment in batch]
        try:
            steps = [
                self._forward([_token(segment, at) for segment in batch]) for at in range(len(batch[0].ids))
            ]
        finally:
            for segment, start in zip(batch, starts, strict=True):
                segment.state.before_last_step = start
        return np.concatenate(steps, axis=1)

    def _run_block(self, index: int, hidden: torch.Tensor, state: TorchState | None) -> torch.Tensor:
        self._running, self._inputs = Blocks(index, index + 1), hidden
        self._cache = BatchCache(self._split.kinds, [state or self.new_state(self._running)])
        cache = {"cache": self._cache} if state else {}
        ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        try:
            return self._hidden_of(self._until_leave(input_ids=ids, use_cache=bool(state), **cache))
        finally:
            self._cache = self._inputs = None

    def _padding(self, batch: Sequence[Segment]) -> dict[str, torch.Tensor]:
        positions, count = [segment.position for segment in batch], len(batch[0].ids)
        past, device = max(positions), self._numerics.device
        if min(positions) == past or not any(kind.attends for kind in self._split.kinds):
            return {}
        starts = torch.tensor(positions, device=device)[:, None]
        padding = {"attention_mask": (torch.arange(past + count, device=device) >= past - starts).long()}
        if self._split.takes_positions:
            padding["position_ids"] = starts + torch.arange(count, device=device)
        return padding

    def _to_device(self, hidden: Floats) -> torch.Tensor:
        return torch.tensor(hidden, dtype=self._dtype, device=self._numerics.device)

    def _hidden_of(self, output: Any) -> torch.Tensor:
        hidden: torch.Tensor = output if self._extras is None else output[0]
        return hidden

    def _until_leave(self, **arguments: Any) -> Any:
        try:
            self._model(**arguments)
        except Leave as leave:
            return leave.output
        raise Unsplittable("it does not run all of its blocks")

    def _gate(self, index: int, block: Callable[..., Any], hidden: Any, *rest: Any, **options: Any) -> Any:
        running = self._running
        if running is None or index < running.start:
            skipped = self._inputs if running is None else hidden
            return skipped if self._extras is None else (skipped, *self._extras)
        if index == running.start and self._inputs is not None:
            hidden = self._inputs
        assert self._cache is not None
        length_reads = self._cache.length_reads
        output = block(hidden, *rest, **options)
        # Such a block takes the longest session's length for everyone's, as Llama 4's temperature does.
        self.pads = self.pads and self._cache.length_reads == length_reads
        if index == running.end - 1:
            raise Leave(output)
        return output

    @torch.inference_mode()
    def _sample_output(self, stack: Any, owned: int) -> Any:
        """Runs one of our blocks, to see the form of what blocks return."""
        forwards = [block.forward for block in stack]
        zeros = torch.zeros((1, 1, self.width), dtype=self._numerics.dtype, device=self._numerics.device)

        def leave(_: torch.Tensor, *rest: Any, **options: Any) -> None:
            raise Leave(forwards[owned](zeros, *rest, **options))

        for index, block in enumerate(stack):
            block.forward = leave if index == owned else lambda *_, **__: zeros
        output = self._until_leave(input_ids=zeros[..., 0].long(), use_cache=False)
        for block, forward in zip(stack, forwards, strict=True):
            block.forward = forward
        return output


def _token(segment: Segment, at: int) -> Segment:
    hidden = None if segment.hidden is None else segment.hidden[at : at + 1]
    return Segment(segment.state, segment.position + at, segment.ids[at : at + 1], hidden)


def _to_floats(tensor: torch.Tensor) -> Floats:
    floats: Floats = tensor.cpu().float().numpy()
    return floats
