"""Multiplies with oneDNN on AMD's processors, where torch's usual library, MKL, can be half as fast."""

from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_ROWS = 16
_SIZE_BITS = 4


def is_faster() -> bool:
    describe: Any = getattr(torch.cpu, "get_capabilities", dict)  # older releases of torch lack it
    backend: Any = torch.backends.mkldnn
    return "AMD" in describe().get("cpu_name", "") and bool(backend.is_available())


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        # oneDNN keeps half a megabyte of code for each shape that it meets, so it is shown only a few.
        step = max(_FEWEST_ROWS, 2 ** len(rows).bit_length() >> _SIZE_BITS)
        padded = nn.functional.pad(rows, (0, 0, 0, missing)) if (missing := -len(rows) % step) else rows
        product = nn.functional.linear(padded.to_mkldnn(), self.weight, self.bias).to_dense()
        return product[: len(rows)].view(*input.shape[:-1], self.out_features)
