"""Learns how a family runs, from one pass through a copy that holds no weights."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from peerd.engine.torch.cache import BatchCache, LayerKind
from peerd.engine.torch.state import TorchState
from peerd.protocol.model import Blocks


class Leave(Exception):
    """Ends a family's `forward` early, with the output of the last block that was wanted."""

    def __init__(self, output: Any = None) -> None:
        self.output = output


class Unsplittable(Exception):
    """Its text is the reason."""


@dataclass
class Trace:
    embedding: set[str] = field(default_factory=set)  # the parameters that are used before the first block
    designs: list[Hashable] = field(default_factory=list)  # equal for blocks that are built alike
    cached_values: int = 0  # the most that any block keeps for a position
    recurrent_values: int = 0  # the most that any block keeps whatever the length


def stand_in(model: nn.Module, name: str, value: torch.Tensor) -> None:
    """Swaps a foreign parameter for a view of one number, which takes no memory."""
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    view = value.expand(getattr(owner, leaf).shape)
    delattr(owner, leaf)
    setattr(owner, leaf, view)
    vars(owner)["_is_hf_initialized"] = vars(view)["_is_hf_initialized"] = True


def survey(model: Any, stack: str, outer: Sequence[str], kinds: Sequence[LayerKind], width: int) -> Trace:
    """Spoils `model`. What lies outside the blocks runs on NaN, and the blocks on shapes alone."""
    found = Trace()
    ran: set[nn.Module] = set()
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in outer}
    for name, owner in owners.items():
        stand_in(model, name, torch.tensor(torch.nan))
        owner.register_forward_pre_hook(lambda module, _: ran.add(module))
    for name, buffer in list(model.named_buffers()):
        if not name.startswith(f"{stack}."):
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, torch.zeros_like(buffer, device="cpu"))

    state = TorchState(Blocks(0, len(kinds)), page=1)
    cache = BatchCache(kinds, [state])

    def visit(index: int, block: Callable[..., Any], hidden: Any, *rest: Any, **options: Any) -> None:
        if index == 0:
            found.embedding = {name for name, owner in owners.items() if owner in ran}
        if hidden.shape != (1, 1, width):
            raise Unsplittable("its blocks pass on more than one hidden state")
        others = [leaf for leaf in tree_leaves((rest, options)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.isnan().any() for tensor in others):
            raise Unsplittable("its later blocks read the embedding too")
        if found.designs.index(found.designs[index]) == index:
            arguments, options = tree_map_only(torch.Tensor, _shape_only, ((hidden, *rest), options))
            # Routing to experts needs real values, but by then the block has filled its cache.
            with contextlib.suppress(NotImplementedError, RuntimeError, KeyError):
                block(*arguments, **options)
            measure(index)
        if index == len(kinds) - 1:
            raise Leave

    def measure(index: int) -> None:
        cached = sum(tensor.numel() for tensor in state.attention.get(index, ()))
        recurrent = sum(tensor.numel() for tensor in cache.recurrent(0).get(index, {}).values())
        if (kinds[index].attends and not cached) or (kinds[index].recurrent_states and not recurrent):
            raise Unsplittable("its blocks do not each keep a cache of their own")
        found.cached_values = max(found.cached_values, cached)
        found.recurrent_values = max(found.recurrent_values, recurrent)

    def gate(index: int, block: Callable[..., Any], hidden: Any, *rest: Any, **options: Any) -> Any:
        # Some families take the first item of what a block returns, and so drop the batch dimension.
        visit(index, block, hidden.reshape(1, 1, -1) if hidden.ndim == 2 else hidden, *rest, **options)
        return torch.zeros((1, 1, width))

    for index, block in enumerate(model.get_submodule(stack)):
        shapes = tuple((name, parameter.shape) for name, parameter in block.named_parameters())
        found.designs.append((kinds[index], shapes))
        block.forward = functools.partial(gate, index, block.forward)
    with contextlib.suppress(Leave), torch.inference_mode():
        model(input_ids=torch.zeros((1, 1), dtype=torch.long), cache=cache, use_cache=True)
        raise Unsplittable("it does not run all of its blocks")
    return found


def _shape_only(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
