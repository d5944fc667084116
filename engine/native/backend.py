"""The `Backend` over a loaded span. The compiled module checks every index that it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from peerd.engine.backend import Factors, Floats, Segment
from peerd.engine.native import extension
from peerd.engine.native.adapters import pack_adapter
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.backward import NativeGradients
from peerd.engine.native.formats import Formats
from peerd.engine.native.layout import cache_shape
from peerd.protocol.engine import EngineInfo
from peerd.protocol.model import Blocks


@dataclass(frozen=True, slots=True)
class NativeState:
    blocks: Blocks
    cache: extension.kernel.Cache


class NativeBackend:
    def __init__(
        self, model: extension.kernel.Model, architecture: Architecture, blocks: Blocks, formats: Formats
    ) -> None:
        self._model = model
        self._vocabulary = architecture.vocabulary
        self._adapters: dict[str | None, int] = {None: 0}
        self.width = architecture.width
        self.gradients = NativeGradients(model, architecture, blocks.start)
        self.info = EngineInfo(
            blocks=blocks,
            path="native",
            quantization=formats.quantize,
            precision=formats.precision,
            rewinds=True,
            cache=cache_shape(architecture, formats),
            backward=self.gradients.costs.least,
        )

    def add_adapter(self, digest: str, factors: Mapping[str, Factors]) -> None:
        self._adapters[digest] = pack_adapter(self._model, self.info.blocks, factors)

    def new_state(self, blocks: Blocks, adapter: str | None = None) -> NativeState:
        first, number = self.info.blocks.start, self._adapters[adapter]
        cache = extension.kernel.new_cache(self._model, blocks.start - first, blocks.end - first, number)
        return NativeState(blocks, cache)

    def copy_prefix(self, source: NativeState, target: NativeState, length: int) -> None:
        extension.kernel.copy_prefix(self._model, source.cache, target.cache, length)

    def truncate(self, state: NativeState, length: int) -> None:
        extension.kernel.truncate(self._model, state.cache, length)

    def forward(self, batch: Sequence[Segment]) -> list[Floats]:
        hidden = np.empty((sum(len(rows.ids) for rows in batch), self.width), np.float32)
        parts: list[Floats] = []
        start = 0
        for rows in batch:
            parts.append(hidden[start : start + len(rows.ids)])
            self._write_inputs(rows, parts[-1])
            start += len(rows.ids)
        sequences = tuple((rows.state.cache, rows.position, len(rows.ids)) for rows in batch)
        extension.kernel.forward(self._model, sequences, hidden)
        return parts

    def logits(self, hidden: Floats) -> Floats:
        if hidden.ndim != 2 or hidden.shape[1] != self.width:
            raise ValueError(f"expected hidden states of width {self.width}, not of shape {hidden.shape}")
        logits = np.empty((len(hidden), self._vocabulary), np.float32)
        extension.kernel.logits(self._model, np.require(hidden, np.float32, ("C", "A")), logits)
        return logits

    def _write_inputs(self, rows: Segment, target: Floats) -> None:
        if rows.hidden is not None:
            if rows.hidden.shape != target.shape:
                raise ValueError(f"expected hidden states of shape {target.shape}, not {rows.hidden.shape}")
            target[:] = rows.hidden
        elif rows.state.blocks.start == 0:
            extension.kernel.embed(self._model, tuple(rows.ids), target)
        else:
            raise ValueError(f"blocks {rows.state.blocks} need hidden states")
