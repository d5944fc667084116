"""Loads a model without its blocks, for a client that runs those on the peers."""

from typing import Any

import torch

from peerd.engine.family.loader import load_part
from peerd.engine.family.structure import Family
from peerd.engine.family.tensors import Tensors
from peerd.engine.weights import Safetensors
from peerd.protocol.model import Blocks


def load_ends(family: Family, weights: Safetensors, dtype: torch.dtype) -> Any:
    """The embeddings, final norm and head. Shards that hold only blocks are never opened."""
    tensors = Tensors(weights)
    values = {
        name: tensors.read(name, dtype, lambda _: None)
        for name in tensors
        if (target := family.destination(name)) and family.block_of(target) is None
    }
    return load_part(family, values, Blocks(0, 0), set(family.outer), torch.zeros((), dtype=dtype))
