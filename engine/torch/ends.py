"""Loads a model without its blocks, for a client that runs those on the peers."""

from typing import Any

import torch

from peerd.engine.files.gguf.storage import EMBEDDING, FINAL_NORM, HEAD
from peerd.engine.files.gguf.weights import GgufWeights, read_floats
from peerd.engine.files.weights import Safetensors
from peerd.engine.torch.loader import load_part
from peerd.engine.torch.structure import SplitModel
from peerd.engine.torch.tensors import READ_VALUES, Tensors
from peerd.protocol.model import Blocks

# Every family that runs from a GGUF file has these names.
_GGUF_ENDS = {EMBEDDING: "model.embed_tokens.weight", FINAL_NORM: "model.norm.weight", HEAD: "lm_head.weight"}


def load_ends(split: SplitModel, weights: Safetensors | GgufWeights, dtype: torch.dtype) -> Any:
    """The embeddings, final norm and head. Shards that hold only blocks are never opened."""
    if isinstance(weights, GgufWeights):
        values = {name: _widened(weights, own, dtype) for own, name in _GGUF_ENDS.items() if own in weights}
    else:
        tensors = Tensors(weights)
        values = {
            name: tensors.read(name, dtype, lambda _: None)
            for name in tensors
            if (target := split.destination(name)) and split.block_of(target) is None
        }
    return load_part(split, values, Blocks(0, 0), set(split.outer), torch.zeros((), dtype=dtype))


def _widened(weights: GgufWeights, name: str, dtype: torch.dtype) -> torch.Tensor:
    if name == FINAL_NORM:
        return torch.tensor(read_floats(weights, name).ravel() - weights.storage.added_to_norms)
    rows, columns = weights.describe(name)[1]
    table, step = torch.empty(rows, columns, dtype=dtype), max(1, READ_VALUES // columns)
    for start in range(0, rows, step):
        table[start : start + step] = torch.tensor(read_floats(weights, name, start, start + step))
    return table
