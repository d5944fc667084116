"""Packs an adapter for the kernel. Mirrors `src/adapter.h`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from peerd.engine.adapters import Adapter, Layer
from peerd.engine.backend import Factors, Floats
from peerd.engine.native import extension
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.config import Config
from peerd.engine.native.layout import matrix_bytes
from peerd.protocol.model import Blocks

# The layers of a block that read one input.
_STACKS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def linear_layers(config: Config) -> list[Layer]:
    model = Architecture.of(config)
    return [
        Layer(f"model.layers.{block}.{name}", block, *shape)
        for block in range(model.blocks)
        for name, shape in model.block_matrices().items()
    ]


def adapter_bytes(adapter: Adapter, block: int) -> int:
    total = 0
    changes = [(layer, change.rank) for layer, change in adapter.changes.items() if layer.block == block]
    for names in _STACKS:
        if ranks := {layer: rank for layer, rank in changes if layer.name.endswith(names)}:
            total += matrix_bytes(sum(ranks.values()), next(iter(ranks)).inputs, "float32")
            total += sum(matrix_bytes(layer.outputs, rank, "float32") for layer, rank in ranks.items())
    return total


def pack_adapter(model: extension.kernel.Model, blocks: Blocks, factors: Mapping[str, Factors]) -> int:
    """Returns the adapter's number in `model`."""
    stacks = tuple(
        _stack([factors.get(f"model.layers.{block}.{name}") for name in names])
        for block in range(blocks.start, blocks.end)
        for names in _STACKS
    )
    return extension.kernel.add_adapter(model, stacks)


def _stack(
    layers: Sequence[Factors | None],
) -> tuple[extension.kernel.Matrix | None, tuple[extension.kernel.Matrix | None, ...]]:
    downs = [layer.down for layer in layers if layer]
    ups = tuple(_matrix(layer.up) if layer else None for layer in layers)
    return _matrix(np.concatenate(downs)) if downs else None, ups


def _matrix(values: Floats) -> extension.kernel.Matrix:
    matrix = extension.kernel.new_matrix("float32", *values.shape)
    extension.kernel.pack(matrix, 0, "float32", values, extension.variants()[0])
    return matrix
