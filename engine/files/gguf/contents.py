"""What a GGUF model's headers say, over all its parts."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Tensor(NamedTuple):
    type: str  # as llama.cpp names it, such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # as NumPy has it: the columns come last
    part: int  # which of the model's files holds it
    offset: int  # from the start of that file
    size: int  # in bytes


class Contents(NamedTuple):
    metadata: Mapping[str, Any]  # numbers, booleans, strings, and lists of them
    tensors: Mapping[str, Tensor]
    kinds: Mapping[str, int] = MappingProxyType({})  # GGUF's number for each key's type, or its elements'
