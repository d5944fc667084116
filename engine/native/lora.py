"""Packs an adapter for the layers that the parts name. See `src/ops/adapter.h`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from peerd.engine.adapters import Adapter, Layer
from peerd.engine.backend import Factors, Floats
from peerd.engine.native import extension
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.config_keys import Config
from peerd.engine.native.layout import Layout
from peerd.engine.native.parts import DeltaRule
from peerd.protocol.model import Blocks


def linear_layers(config: Config) -> list[Layer]:
    layout = Layout(Architecture.of(config))
    return [layer for stack in _stacks(layout, Blocks(0, len(layout.model.blocks))) for layer in stack]


def adapter_bytes(config: Config, adapter: Adapter, block: int) -> int:
    total, size = 0, extension.kernel.matrix_bytes
    for stack in _stacks(Layout(Architecture.of(config)), Blocks(block, block + 1)):
        if ranks := {layer: adapter.changes[layer].rank for layer in stack if layer in adapter.changes}:
            total += size(sum(ranks.values()), stack[0].inputs, "float32")
            total += sum(size(layer.outputs, rank, "float32") for layer, rank in ranks.items())
    return total


def pack_adapter(
    model: extension.kernel.Model, layout: Layout, blocks: Blocks, factors: Mapping[str, Factors]
) -> int:
    """Returns the adapter's number in `model`."""
    factors = {**factors, **_for_tiled_heads(layout, blocks, factors)}
    packed = (_pack([factors.get(layer.name) for layer in stack]) for stack in _stacks(layout, blocks))
    return extension.kernel.add_adapter(model, tuple(packed))


def _for_tiled_heads(layout: Layout, blocks: Blocks, factors: Mapping[str, Factors]) -> dict[str, Factors]:
    """Adapters have a delta rule's value heads in transformers' order."""
    changed = {}
    for rule, _, stacks, *_ in layout.parts(blocks):
        if not (isinstance(rule, DeltaRule) and rule.tiled):
            continue
        heads = np.arange(rule.value_heads).reshape(rule.key_heads, -1).T.ravel()
        values = (heads[:, None] * rule.value_size + np.arange(rule.value_size)).ravel()
        keys = 2 * rule.key_heads * rule.key_size
        inputs, (output,) = stacks
        orders = np.concatenate([np.arange(keys), keys + values]), values, heads, heads
        for layer, order in zip(inputs, orders, strict=True):
            if own := factors.get(layer.name):
                changed[layer.name] = Factors(own.down, own.up[order])
        if own := factors.get(output.name):
            changed[output.name] = Factors(own.down.take(values, axis=1), own.up)
    return changed


def _stacks(layout: Layout, blocks: Blocks) -> list[list[Layer]]:
    return [stack for part in layout.parts(blocks) for stack in part.stacks]


def _pack(
    layers: Sequence[Factors | None],
) -> tuple[extension.kernel.Matrix | None, tuple[extension.kernel.Matrix | None, ...]]:
    downs = [layer.down for layer in layers if layer]
    ups = tuple(_matrix(layer.up) if layer else None for layer in layers)
    return _matrix(np.concatenate(downs)) if downs else None, ups


def _matrix(values: Floats) -> extension.kernel.Matrix:
    matrix = extension.kernel.new_matrix("float32", *values.shape)
    extension.kernel.pack(matrix, 0, "float32", values, extension.variants()[0])
    return matrix
