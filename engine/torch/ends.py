"""Loads a model without its blocks, for a client that runs those on the peers."""

from typing import Any

import torch

from peerd.engine.files.weights import Safetensors
from peerd.engine.torch.loader import load_part
from peerd.engine.torch.structure import SplitModel
from peerd.engine.torch.tensors import Tensors
from peerd.protocol.model import Blocks


def load_ends(split: SplitModel, weights: Safetensors, dtype: torch.dtype) -> Any:
    """The embeddings, final norm and head. Shards that hold only blocks are never opened."""
    tensors = Tensors(weights)
    values = {
        name: tensors.read(name, dtype, lambda _: None)
        for name in tensors
        if (target := split.destination(name)) and split.block_of(target) is None
    }
    return load_part(split, values, Blocks(0, 0), set(split.outer), torch.zeros((), dtype=dtype))
