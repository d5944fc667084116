"""From an input's hidden states to its vector: pooling, and the steps after it."""

from collections.abc import Callable

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from peerd.engine.embedding.recipe import Dense, Recipe
from peerd.engine.files.weights import damaged
from peerd.protocol.errors import SetupError


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(states), dtype=states.dtype)
    return weights @ states / weights.sum()


# Each takes the states to pool, and the position of the first of them.
_POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) * len(states) ** -0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


class _Projection(nn.Module):
    def __init__(self, dense: Dense) -> None:
        super().__init__()
        stated = dense.settings
        self.linear = nn.Linear(stated.in_features, stated.out_features, stated.bias)
        self.activation = getattr(nn, stated.activation)()
        self.residual: nn.Module | None = None
        if stated.use_residual and stated.in_features == stated.out_features:
            self.residual = nn.Identity()
        elif stated.use_residual:
            self.residual = nn.Linear(stated.in_features, stated.out_features, bias=False)
        try:
            self.load_state_dict(load_file(dense.weights))
        except (RuntimeError, SafetensorError) as error:
            raise damaged(dense.weights, "does not hold the weights that its config describes") from error

    def forward(self, vectors: Tensor) -> Tensor:
        projected: Tensor = self.activation(self.linear(vectors))
        return projected if self.residual is None else projected + self.residual(vectors)


class Head:
    def __init__(self, recipe: Recipe, hidden_size: int) -> None:
        self._poolings = [_POOLINGS[mode] for mode in recipe.pooling]
        self._steps: list[Callable[[Tensor], Tensor]] = []
        self.values = 0  # in its weights
        width = hidden_size * len(recipe.pooling)
        for step in recipe.steps:
            if not isinstance(step, Dense):
                self._steps.append(nn.functional.normalize)
                continue
            if (taken := step.settings.in_features) != width:
                raise SetupError(
                    f"{step.weights.parent} takes {taken} values, but is given {width}. Correct the model."
                )
            self._steps.append(projection := _Projection(step))
            self.values += sum(weights.numel() for weights in projection.parameters())
            width = step.settings.out_features
        self.width = min(width, recipe.width or width)

    def pool(self, states: Tensor, unpooled: int) -> Tensor:
        """`states` are those of one input, without padding."""
        return torch.cat([pooling(states[unpooled:], unpooled) for pooling in self._poolings])

    def finish(self, pooled: Tensor) -> Tensor:
        for step in self._steps:
            pooled = step(pooled)
        return pooled[:, : self.width]
