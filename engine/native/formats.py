"""How a span stores its weights and its cache."""

from dataclasses import dataclass
from typing import Literal, get_args

from peerd.protocol.errors import SetupError

Quantization = Literal["none", "int8", "int4"]
CacheDtype = Literal["auto", "float32", "float16"]

# Peers that report the same precision give the same bits. Any change to the arithmetic needs a new number.
_ARITHMETIC = "native-1"

# Names the files of kept weights. Any change to their bytes, or to the order of those, needs a new number.
_PACKING = 1

# Under int4 these keep eight bits, because their errors cost the most for their size.
_SENSITIVE = ("embed_tokens", "lm_head", "v_proj")


@dataclass(frozen=True, slots=True)
class Formats:
    quantize: Quantization = "none"
    cache_dtype: CacheDtype = "auto"

    def __post_init__(self) -> None:
        for name, value, choices in [
            ("quantisation", self.quantize, get_args(Quantization)),
            ("cache dtype", self.cache_dtype, get_args(CacheDtype)),
        ]:
            if value not in choices:
                raise SetupError(f"There is no {name} {value!r}. Choose from {', '.join(choices)}.")

    @property
    def cache(self) -> str:
        if self.cache_dtype != "auto":
            return self.cache_dtype
        return "float32" if self.quantize == "none" else "float16"

    @property
    def precision(self) -> str:
        weights = [] if self.quantize == "none" else [self.quantize]
        return "-".join([_ARITHMETIC, *weights, self.cache])

    @property
    def packing(self) -> str:
        return f"{self.quantize}-{_ARITHMETIC}.{_PACKING}"

    def matrix(self, name: str, stored: str) -> str:
        """The format in memory of the matrix `name`, whose dtype in the checkpoint is `stored`."""
        if self.quantize == "none":
            return stored
        return "int8" if any(part in _SENSITIVE for part in name.split(".")) else self.quantize


EXACT = Formats()
