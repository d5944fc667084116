"""How a span stores its weights and its cache."""

from dataclasses import dataclass
from typing import get_args

from peerd.engine.files.weights import DTYPE_NAMES
from peerd.protocol.errors import SetupError
from peerd.protocol.weight_formats import CacheDtype, weight_format

# Peers that report the same precision give the same bits. Any change to the arithmetic needs a new number.
_ARITHMETIC = "native-1"

# Names the files of kept weights. Any change to their bytes, or to the order of those, needs a new number.
_PACKING = 1


@dataclass(frozen=True, slots=True)
class Formats:
    quantize: str = "none"  # a name in `WEIGHT_FORMATS`
    cache_dtype: CacheDtype = "auto"
    gguf: str | None = None  # the quantisation of a GGUF file, whose weights stay as they are

    def __post_init__(self) -> None:
        weight_format(self.quantize)
        if self.cache_dtype not in (choices := get_args(CacheDtype)):
            raise SetupError(
                f"There is no cache dtype {self.cache_dtype!r}. Choose from {', '.join(choices)}."
            )

    @property
    def quantization(self) -> str:
        return self.gguf or self.quantize

    @property
    def cache(self) -> str:
        if self.cache_dtype != "auto":
            return self.cache_dtype
        return (
            "float16" if self.gguf not in (None, *DTYPE_NAMES) else weight_format(self.quantize).cache_dtype
        )

    @property
    def precision(self) -> str:
        weights = [] if self.quantization == "none" else [self.quantization]
        return "-".join([_ARITHMETIC, *weights, self.cache])

    @property
    def packing(self) -> str:
        return f"{self.quantize}-{_ARITHMETIC}.{_PACKING}"

    def matrix(self, stored: str, sensitive: bool) -> str:
        """The kernel's format for a matrix whose dtype in the checkpoint is `stored`."""
        chosen = weight_format(self.quantize)
        return (chosen.sensitive_matrices if sensitive else chosen.matrices) or stored


EXACT = Formats()
