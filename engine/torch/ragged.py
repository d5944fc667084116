"""Keys or values of sessions of unequal length, which a family takes for one left-padded tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

_DESCRIPTIONS: Any = [
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    torch.Tensor.size,
    torch.Tensor.dim,
]


class Ragged(torch.Tensor):
    """torch's own attention reads each session's cache where it lies. Any other use gets a padded copy."""

    rows: Sequence[torch.Tensor]  # each [1, heads, positions, width]
    _padded: torch.Tensor | None

    @classmethod
    def of(cls, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        if len(rows) == 1:
            return rows[0]
        _, heads, _, width = rows[0].shape
        shape = (len(rows), heads, max(row.shape[2] for row in rows), width)
        ragged = rows[0].new_empty(()).expand(shape).as_subclass(cls)
        ragged.rows, ragged._padded = rows, None
        return ragged

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        options = options or {}
        if function in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        if function is scaled_dot_product_attention and [type(each) for each in arguments[1:]] == [cls, cls]:
            return _attend(*arguments, **options)
        arguments, options = tree_map_only(cls, cls._pad, (arguments, options))
        return function(*arguments, **options)

    def _pad(self) -> torch.Tensor:
        if self._padded is None:
            self._padded = self.rows[0].new_zeros(self.shape)
            for index, row in enumerate(self.rows):
                self._padded[index, :, -row.shape[2] :] = row[0]
        return self._padded


def _attend(
    query: torch.Tensor, keys: Ragged, values: Ragged, attn_mask: torch.Tensor | None = None, **options: Any
) -> torch.Tensor:
    masks = None if attn_mask is None else attn_mask.expand(len(query), -1, -1, -1)
    results = []
    for index, (key, value) in enumerate(zip(keys.rows, values.rows, strict=True)):
        # A copy, since CUDA's kernels want a mask that starts on a word boundary.
        mask = None if masks is None else masks[index : index + 1, :, :, -key.shape[2] :].clone()
        results.append(scaled_dot_product_attention(query[index : index + 1], key, value, mask, **options))
    return torch.cat(results)
