"""Gradients through quantised matrices, for which autograd would keep a float copy, or has no rule."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The way back reads this many of an int4 matrix's columns at a time.
SLICE_COLUMNS = 1024


class FrozenProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is functional.linear and not options and hasattr(arguments[1], "qdata"):
            return _Product.apply(*arguments)  # type: ignore[no-untyped-call]
        return function(*arguments, **(options or {}))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        context.weight = weight
        # Not a view, which the family could not change in place.
        return functional.linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        weight, parts = context.weight, []
        if _unpacks(weight):
            return gradient @ weight.dequantize().to(gradient.dtype), None, None
        # Only the product knows how int4 is packed. That of unit vectors gives the columns.
        columns = torch.arange(weight.shape[1], device=gradient.device)
        for some in torch.split(columns, SLICE_COLUMNS):
            units = (some[:, None] == columns).to(gradient.dtype)
            parts.append(gradient @ functional.linear(units, weight).T)
        return torch.cat(parts, -1), None, None


def _unpacks(weight: Any) -> bool:
    return bool(weight.qdata.dtype == torch.int8)
