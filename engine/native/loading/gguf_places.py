"""Finds where a GGUF file holds each tensor that the kernel takes. Its names go by role, in every family."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from peerd.engine.backend import Weights
from peerd.engine.files.gguf.storage import (
    BLOCK_TYPES,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Storage,
    block_of,
    quoted,
)
from peerd.engine.files.gguf.weights import read_floats
from peerd.engine.files.weights import DTYPE_NAMES
from peerd.engine.native.layout import Layout, PartLayout, TensorSlot
from peerd.engine.native.parts import Attention, DeltaRule
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, Footprint

# For each kind of part: a block's tensors, with the roles whose rows follow each other there. Each that the
# file has takes those of its roles that are still open. # marks an expert's role, and {} its number.
_FEED_FORWARD_NORM = {"ffn_norm": "norm", "post_attention_norm": "norm"}
_TENSORS = {
    "attention": {
        "attn_norm": "norm",
        "attn_q": "query",
        "attn_k": "key",
        "attn_v": "value",
        "attn_qkv": "query key value",
        "attn_output": "output",
        "attn_out": "output",
        "attn_q_norm": "query_norm",
        "attn_k_norm": "key_norm",
        "attn_sinks": "sink_scores",
        "post_attention_norm": "output_norm",
    },
    "delta_rule": {
        "attn_norm": "norm",
        "attn_qkv": "input",
        "attn_gate": "gate",
        "attn_qkv_gate": "input gate",
        "ssm_beta": "strength",
        "ssm_alpha": "decay",
        "ssm_beta_alpha": "strength decay",
        "ssm_conv1d": "convolution",
        "ssm_a": "negated_decay_rate",
        "ssm_dt.bias": "decay_bias",
        "ssm_dt": "decay_bias",
        "ssm_norm": "result_norm",
        "ssm_out": "output",
    },
    "gated_mlp": {
        **_FEED_FORWARD_NORM,
        "ffn_gate": "gate",
        "ffn_up": "gate up",
        "ffn_down": "down",
        "post_ffw_norm": "output_norm",
        "layer_output_scale": "sum_scale",
    },
    "experts": {
        **_FEED_FORWARD_NORM,
        "ffn_gate_inp": "router",
        **{f"ffn_{layer}_exps": f"{layer}#" for layer in ("gate", "up", "down")},
        "ffn_gate_up_exps": "gate# up#",
        **{f"ffn_{layer}.{{}}": f"{layer}#" for layer in ("gate", "up", "down")},  # Mixtral's first files
        "ffn_gate_inp_shexp": "shared_router",
        **{f"ffn_{layer}_shexp": f"shared_{layer}" for layer in ("gate", "up", "down")},
    },
}


class Place(NamedTuple):
    tensor: str
    dtype: str  # in which the kernel gets it
    shape: tuple[int, ...]
    first: int  # a matrix's first row in the tensor, or a vector's first value
    head_size: int = 0  # unless it is zero, its rows are paired: see `Storage`


class Places:
    """From the config alone. It raises `SetupError` if a tensor is missing, misshapen or left over."""

    def __init__(self, layout: Layout, storage: Storage) -> None:
        self._layout, self._storage = layout, storage
        self._in_block: dict[int | None, list[str]] = defaultdict(list)
        for tensor in storage.tensors:
            self._in_block[block_of(tensor)].append(tensor)

    def of_span(self, blocks: Blocks) -> dict[str, Place]:
        """By the slots' names. It has both ends, as a tied head is the embedding."""
        return self._of_ends() | {
            name: place for block in range(blocks.start, blocks.end) for name, place in self._of_block(block)
        }

    def footprint(self) -> Footprint:
        """It checks every tensor, but looks only once at blocks that are alike."""
        blocks, tensors = self._layout.model.blocks, self._storage.tensors
        firsts: dict[object, int] = {}
        examples = []
        for index, block in enumerate(blocks):
            stored = frozenset((name.split(".", 2)[2], tensors[name]) for name in self._in_block[index])
            examples.append(firsts.setdefault((block, stored), index))
        places = self._of_ends() | dict(pair for index in firsts.values() for pair in self._of_block(index))
        places.setdefault(self._layout.head.name, places[self._layout.embedding.name])
        return self._layout.footprint(lambda slot: places[slot.name].dtype, examples)

    def _of_ends(self) -> dict[str, Place]:
        layout = self._layout
        ends = {EMBEDDING: layout.embedding, FINAL_NORM: layout.final_norm}
        ends |= {} if layout.model.tied else {HEAD: layout.head}
        for tensor in ends.keys() - self._storage.tensors.keys():
            raise SetupError(f"it lacks the tensor {tensor}")
        return dict(pair for tensor, slot in ends.items() for pair in self._cut(tensor, [[slot]], None))

    def _of_block(self, block: int) -> Iterator[tuple[str, Place]]:
        unused = set(self._in_block[block])
        for part in self._layout.block(block):
            yield from self._of_part(part, f"blk.{block}.", unused)
        if unused:
            raise SetupError(f"it holds the tensor {quoted(min(unused))}, which its family does not use")

    def _of_part(self, part: PartLayout, prefix: str, unused: set[str]) -> Iterator[tuple[str, Place]]:
        # By role and whether it is a bias: one slot, or one for each expert.
        unplaced: dict[tuple[str, bool], list[TensorSlot]] = defaultdict(list)
        for slot in part.slots:
            unplaced[_role(slot), slot.role.endswith(".bias")].append(slot)
        table = _TENSORS[part.part.kind]
        for (stem, roles), suffix in product(table.items(), (".weight", ".bias", "")):
            if (tensor := prefix + stem + suffix).format(0) not in unused:
                continue
            keys = [key for role in roles.split() if (key := (role, suffix == ".bias")) in unplaced]
            layers = [unplaced.pop(key) for key in keys]
            if layers and "{}" in stem:
                cuts = {tensor.format(expert): [[slot]] for expert, slot in enumerate(layers[0])}
            else:
                cuts = {tensor: layers} if layers else {}
            self._check_alike(list(cuts), unused)
            for tensor, layers in cuts.items():
                unused.remove(tensor)
                yield from self._cut(tensor, layers, part)
        for (role, bias), (slot, *_) in unplaced.items():
            stem = next(stem for stem, roles in table.items() if role in roles.split())
            suffix = ".bias" if bias else ".weight" if "." in slot.role else ""
            raise SetupError(f"it lacks the tensor {prefix}{stem}{suffix}")

    def _check_alike(self, experts: Sequence[str], unused: set[str]) -> None:
        """A layer's experts share their inputs, which all block types take in one form."""
        for tensor in experts:
            if tensor not in unused:
                raise SetupError(f"it lacks the tensor {tensor}")
            kinds = {self._storage.tensors[each][0] for each in (experts[0], tensor)}
            if len(kinds) > 1 and not kinds <= BLOCK_TYPES.keys():
                raise SetupError(f"{tensor} and {experts[0]} mix {' and '.join(sorted(kinds))}")

    def _cut(
        self, tensor: str, layers: Sequence[Sequence[TensorSlot]], part: PartLayout | None
    ) -> Iterator[tuple[str, Place]]:
        """Each expert in turn has the rows of each of the `layers`."""
        (kind, found), settings, example = self._storage.tensors[tensor], part and part.part, layers[0][0]
        shape = (len(layers[0]), sum(layer[0].shape[0] for layer in layers), *example.shape[1:])
        if isinstance(settings, DeltaRule) and _role(example) == "convolution":
            shape = (shape[1] // settings.taps, settings.taps)
        if found[-1] != shape[-1] or _squeezed(found) != _squeezed(shape):
            implied = shape[1:] if shape[0] == 1 else shape
            raise SetupError(f"{tensor} has the shape {found}, but its metadata implies {implied}")
        widened = len(example.shape) == 1 or (example.exact and kind in BLOCK_TYPES)
        dtype, first = "float32" if widened else DTYPE_NAMES.get(kind, kind), 0
        head_size = settings.head_size if isinstance(settings, Attention) and self._storage.paired_rows else 0
        for expert in zip(*layers, strict=True):
            for slot in expert:
                paired = head_size if slot.role.startswith(("query.", "key.")) else 0
                yield slot.name, Place(tensor, dtype, slot.shape, first, paired)
                first += slot.shape[0]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _role(slot: TensorSlot) -> str:
    layer, expert, _ = slot.role.partition(".")[0].partition("#")
    return layer + expert


class Placed:
    """Shows a GGUF model's `Weights` under the slots' names, with their rows in the kernel's order."""

    def __init__(self, weights: Weights, places: Mapping[str, Place]) -> None:
        self._weights, self._places = weights, places
        self._held: tuple[tuple[Place, int], NDArray[Any]] | None = None

    @property
    def config(self) -> Mapping[str, Any]:
        return self._weights.config

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        place = self._places[name]
        return place.dtype, place.shape

    def read(self, name: str, start: int = 0, end: int | None = None) -> NDArray[Any]:
        place = self._places[name]
        start, end, _ = slice(start, end).indices(place.shape[0])
        if not (size := place.head_size):
            return self._as_stored(place, start, end)
        firsts = range(start - start % size, end, size)
        return np.concatenate(
            [self._head(place, first)[max(start - first, 0) : end - first] for first in firsts]
        )

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> NDArray[np.uint8]:
        return self.read(name, start, end).view(np.uint8)

    def _head(self, place: Place, first: int) -> NDArray[Any]:
        """It holds the last one, in which the next slice may begin."""
        if self._held is None or self._held[0] != (place, first):
            rows = self._as_stored(place, first, first + place.head_size)
            self._held = (place, first), np.concatenate([rows[::2], rows[1::2]])
        return self._held[1]

    def _as_stored(self, place: Place, start: int, end: int) -> NDArray[Any]:
        start, end = place.first + start, place.first + end
        if len(place.shape) == 1:
            columns = self._weights.describe(place.tensor)[1][1]
            values = read_floats(self._weights, place.tensor, start // columns, -(-end // columns))
            return values.ravel()[start % columns :][: end - start]
        if place.dtype == "float32":
            return read_floats(self._weights, place.tensor, start, end)
        return self._weights.read(place.tensor, start, end)
