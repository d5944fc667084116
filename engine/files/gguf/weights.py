"""Reads a GGUF model's tensors by rows, as they lie in the file."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from peerd.engine.backend import Floats, Weights
from peerd.engine.files.gguf.contents import Contents
from peerd.engine.files.gguf.storage import BLOCK_TYPES, EMBEDDING, HEAD, KEY, Storage, block_of, is_text
from peerd.engine.files.weights import DTYPE_NAMES, STORAGE, to_float32
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks

# Given a tensor's name and a range of its bytes.
Read = Callable[[str, int, int], NDArray[np.uint8]]


class GgufWeights:
    """The `Weights` of a GGUF model, by the file's own names.

    Each tensor is one matrix, with the rows of all its experts. Rows of a block type come as bytes.
    """

    def __init__(self, config: Mapping[str, Any], contents: Contents, read: Read) -> None:
        self._config, self._contents, self._tensors = config, contents, contents.tensors
        self.storage, self.read_range = _storage(config), read
        self.block_count: int = config["num_hidden_layers"]

    @functools.cached_property
    def contents(self) -> Contents:
        """With only the text model's tensors."""
        names = tensors_of_span(self._config, self._contents, Blocks(0, self.block_count))
        return self._contents._replace(tensors={name: self._tensors[name] for name in names})

    @functools.cached_property
    def config(self) -> Mapping[str, Any]:
        """With the part of RoPE's scaling that is a tensor, which it reads."""
        if (name := self.storage.rope_divisors) is None:
            return self._config
        ropes = copy.deepcopy(self._config["rope_parameters"])
        ropes.get("full_attention", ropes)["gguf_divisors"] = read_floats(self, name).ravel().tolist()
        return {**self._config, "rope_parameters": ropes}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A block type keeps its name from the file."""
        if name not in self._tensors:
            raise SetupError(f"The model lacks the tensor {name}. Use a complete copy of it.")
        tensor = self._tensors[name]
        return DTYPE_NAMES.get(tensor.type, tensor.type), (math.prod(tensor.shape[:-1]), tensor.shape[-1])

    def read(self, name: str, start: int = 0, end: int | None = None) -> NDArray[Any]:
        values = self.read_bytes(name, start, end)
        return values.view(STORAGE.get(self.describe(name)[0], np.uint8))

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> NDArray[np.uint8]:
        count = self.describe(name)[1][0]
        rows, row_bytes = range(count)[start:end], self._tensors[name].size // max(count, 1)
        values = self.read_range(name, rows.start * row_bytes, rows.stop * row_bytes)
        return values.reshape(len(rows), row_bytes)


def read_floats(weights: Weights, name: str, start: int = 0, end: int | None = None) -> Floats:
    """The exact values of some rows of `weights`, whatever their type."""
    dtype, rows = weights.describe(name)[0], weights.read(name, start, end)
    return dequantize(rows, GGMLQuantizationType[dtype]) if dtype in BLOCK_TYPES else to_float32(rows)


def tensors_of_span(config: Mapping[str, Any], contents: Contents, blocks: Blocks) -> list[str]:
    """All that any engine reads to load `blocks`, in the order of the headers."""
    span, last = range(blocks.start, blocks.end), blocks.end == config["num_hidden_layers"]

    def needed(name: str) -> bool:
        if (block := block_of(name)) is not None:
            return block in span
        if name == EMBEDDING:
            return blocks.start == 0 or (last and HEAD not in contents.tensors)
        return last if name.startswith("output") else is_text(name)

    return list(filter(needed, contents.tensors))


def _storage(config: Mapping[str, Any]) -> Storage:
    storage = Storage.of(config)
    assert storage is not None, f"a config from `config_of` has {KEY}"
    return storage
