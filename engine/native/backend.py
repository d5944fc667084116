"""The `Backend` over a loaded span. The compiled module checks every index that it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from peerd.engine.backend import Factors, Floats, Segment
from peerd.engine.native import extension
from peerd.engine.native.backward import NativeGradients
from peerd.engine.native.caches.kernel_cache import KernelCache
from peerd.engine.native.layout import Layout
from peerd.engine.native.lora import pack_adapter
from peerd.engine.outputs import Outputs
from peerd.engine.rewinding.snapshots import Snapshots
from peerd.engine.rewinding.state import ReplayingState, State
from peerd.protocol.engine import EngineInfo
from peerd.protocol.model import Blocks

NativeState = State[KernelCache]


class NativeBackend:
    outage = None

    def __init__(self, model: extension.kernel.Model, layout: Layout, blocks: Blocks) -> None:
        self._model, self._layout = model, layout
        self._sizes = layout.cache_sizes()
        self._adapters: dict[str | None, int] = {None: 0}
        self.width = layout.model.width
        self.gradients = NativeGradients(model, layout, blocks)
        self.info = EngineInfo(
            blocks=blocks,
            path="native",
            quantization=layout.formats.quantization,
            precision=layout.formats.precision,
            rewinds=True,
            cache=self._sizes.shape(),
            backward=self.gradients.costs.least,
        )

    def add_adapter(self, digest: str, factors: Mapping[str, Factors]) -> None:
        self._adapters[digest] = pack_adapter(self._model, self._layout, self.info.blocks, factors)

    def new_state(self, blocks: Blocks, adapter: str | None = None) -> NativeState:
        first, number = self.info.blocks.start, self._adapters[adapter]
        snapshots, window, pages = self._sizes.keeping(blocks.start, blocks.end)
        own = blocks.start - first, blocks.end - first
        cache = KernelCache(self._model, extension.kernel.new_cache(self._model, *own, number, window, pages))
        if not snapshots:
            return State(blocks, cache)
        inputs = Outputs(self.width, self._sizes.page)
        return ReplayingState(blocks, cache, inputs, Snapshots(snapshots))

    def copy_prefix(self, source: NativeState, target: NativeState, length: int) -> None:
        target.copy_prefix(source, length)

    def truncate(self, state: NativeState, length: int) -> None:
        state.truncate(length)

    def catch_up(self, state: NativeState, position: int, most: int) -> int:
        return state.catch_up(position, most)

    def forward(self, batch: Sequence[Segment]) -> list[Floats]:
        hidden = np.empty((sum(len(segment.ids) for segment in batch), self.width), np.float32)
        outputs: list[Floats] = []
        start = 0
        for segment in batch:
            outputs.append(hidden[start : start + len(segment.ids)])
            self._write_inputs(segment, outputs[-1])
            start += len(segment.ids)
        for segment, inputs in zip(batch, outputs, strict=True):
            segment.state.begin(segment.position, inputs, segment.prompt)
        sequences = tuple((each.state.cache.handle, each.position, len(each.ids)) for each in batch)
        extension.kernel.forward(self._model, sequences, hidden)
        for segment in batch:
            segment.state.end()
        return outputs

    def logits(self, hidden: Floats) -> Floats:
        if hidden.ndim != 2 or hidden.shape[1] != self.width:
            raise ValueError(f"expected hidden states of width {self.width}, not of shape {hidden.shape}")
        logits = np.empty((len(hidden), self._layout.model.vocabulary), np.float32)
        extension.kernel.logits(self._model, np.require(hidden, np.float32, ("C", "A")), logits)
        return logits

    def close(self) -> None:
        """Dropping it frees all."""

    def _write_inputs(self, segment: Segment, target: Floats) -> None:
        if segment.hidden is not None:
            if segment.hidden.shape != target.shape:
                raise ValueError(
                    f"expected hidden states of shape {target.shape}, not {segment.hidden.shape}"
                )
            target[:] = segment.hidden
        elif segment.state.blocks.start == 0:
            extension.kernel.embed(self._model, tuple(segment.ids), target)
        else:
            raise ValueError(f"blocks {segment.state.blocks} need hidden states")
