"""An adapter that fits its model. Its values stay on disk until a span loads its part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from peerd.engine.backend import Factors
from peerd.engine.files.weights import Safetensors, to_float32
from peerd.protocol.engine import OnProgress
from peerd.protocol.model import AdapterId, Blocks


class Layer(NamedTuple):
    """A linear layer of the model."""

    name: str  # in full, as transformers has it
    block: int
    outputs: int
    inputs: int

    def tensor(self, factor: str) -> str:
        return f"base_model.model.{self.name}.lora_{factor}.weight"


class Change(NamedTuple):
    rank: int
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    id: AdapterId
    changes: Mapping[Layer, Change]
    open_weights: Callable[[OnProgress], Safetensors]  # refuses a file that has changed

    def read(self, blocks: Blocks, progress: OnProgress) -> dict[str, Factors]:
        """By the layer's name, with the scale in `up`."""
        weights = self.open_weights(progress)
        layers = [layer for layer in self.changes if blocks.start <= layer.block < blocks.end]
        factors = {}
        for done, layer in enumerate(layers, 1):
            down, up = (to_float32(weights.read(layer.tensor(factor))) for factor in "AB")
            with np.errstate(all="ignore"):
                factors[layer.name] = Factors(down, up * np.float32(self.changes[layer].scale))
            progress(f"Loading adapter {self.id.name}", done, len(layers))
        return factors
