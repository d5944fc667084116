"""Weights that stay in their 16 bits, while a family on the CPU sees float32 and computes in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# A product widens so many weights at a time, so that it reads them from the processor's cache.
SLICE_VALUES = 2**19

# These only choose or arrange values, so their results can stay narrow.
_ARRANGING = {
    *(aten.alias, aten.detach, aten.clone, aten.cat, aten.stack, aten.split, aten.split_with_sizes),
    *(aten.t, aten.transpose, aten.permute, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze),
    *(aten.select, aten.slice, aten.unbind, aten.narrow, aten.chunk, aten.expand),
    *(aten.numpy_T, aten.mT, aten.reshape, aten.flatten),
}
_GATHERING = {aten.embedding, aten.index, aten.index_select}


class Narrow(torch.Tensor):
    stored: torch.Tensor

    def __new__(cls, stored: torch.Tensor) -> "Narrow":
        with torch.inference_mode(False):  # or a view of it could not be made in that mode
            wide = torch.Tensor._make_wrapper_subclass(
                cls, stored.shape, stored.stride(), dtype=torch.float32
            )
        wide.stored = stored
        return wide

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        kind, options = operation.overloadpacket, options or {}

        def run(convert: Callable[[Narrow], torch.Tensor]) -> Any:
            return operation(*tree_map_only(Narrow, convert, arguments), **options)

        if kind is aten.linear and not options and isinstance(arguments[1], Narrow):
            inputs, weight, *bias = arguments
            return _product(inputs, weight.stored.T, *bias)
        if kind in (aten.mm, aten.matmul) and isinstance(arguments[1], Narrow) and arguments[1].ndim == 2:
            return _product(arguments[0], arguments[1].stored)
        if kind is aten.bmm and isinstance(arguments[1], Narrow):
            return torch.stack(list(map(_product, arguments[0], arguments[1].stored)))
        if kind is aten.addmm and not options and isinstance(arguments[2], Narrow):
            return _product(arguments[1], arguments[2].stored, arguments[0])
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if kind in _ARRANGING and all(isinstance(each, Narrow) for each in tensors):
            return tree_map_only(torch.Tensor, Narrow, run(lambda each: each.stored))
        if kind in _GATHERING:
            return run(lambda each: each.stored).float()
        if operation._schema.is_mutable and isinstance(arguments[0], Narrow):
            raise NotImplementedError(f"{operation} would change a weight")
        return run(lambda each: each.stored.float())


def _product(inputs: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`inputs @ matrix + bias`. The slices are cut so that each lies together in memory."""
    if matrix.stride(0) < matrix.stride(1):
        slices = torch.split(matrix.T, max(1, SLICE_VALUES // matrix.shape[0]))
        result = torch.cat([functional.linear(inputs, rows.float()) for rows in slices], -1)
    else:
        count = max(1, SLICE_VALUES // matrix.shape[1])
        result = inputs.new_zeros((*inputs.shape[:-1], matrix.shape[1]))
        for columns, rows in zip(torch.split(inputs, count, -1), torch.split(matrix, count), strict=True):
            result += columns @ rows.float()
    return result if bias is None else result + bias
