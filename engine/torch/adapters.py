"""Applies an adapter through hooks, which exist only while its own sessions run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from peerd.engine.adapters import Adapter, Layer
from peerd.engine.backend import Factors
from peerd.engine.torch.structure import FLOAT_BYTES, SplitModel


class Patch(NamedTuple):
    module: nn.Module
    down: torch.Tensor
    up: torch.Tensor


def linear_layers(split: SplitModel) -> list[Layer]:
    layers = []
    for index, block in enumerate(split.hollow_blocks):
        for name, module in block.named_modules(prefix=f"{split.stack}.{index}"):
            if isinstance(module, nn.Linear):
                layers.append(Layer(name, index, module.out_features, module.in_features))
            elif isinstance(module, Conv1D):
                layers.append(Layer(name, index, module.nf, module.nx))
    return layers


def adapter_bytes(adapter: Adapter, block: int) -> int:
    changes = ((layer, change) for layer, change in adapter.changes.items() if layer.block == block)
    return FLOAT_BYTES * sum(change.rank * (layer.inputs + layer.outputs) for layer, change in changes)


def place(model: nn.Module, factors: Mapping[str, Factors], device: str) -> list[Patch]:
    return [
        Patch(model.get_submodule(name), torch.from_numpy(down).to(device), torch.from_numpy(up).to(device))
        for name, (down, up) in factors.items()
    ]


@contextmanager
def applied(patches: Sequence[Patch]) -> Iterator[None]:
    with ExitStack() as hooks:
        for patch in patches:
            hooks.enter_context(patch.module.register_forward_hook(partial(_add, patch)))
        yield


def _add(patch: Patch, _: nn.Module, inputs: Sequence[torch.Tensor], result: torch.Tensor) -> torch.Tensor:
    """In float32 whatever the model's dtype, as in peft."""
    return (result + linear(linear(inputs[0].float(), patch.down), patch.up)).to(result.dtype)
