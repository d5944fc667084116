"""The table of weight formats: what `--quantize` can choose, and what each choice means to each engine."""

from typing import Literal, NamedTuple

from peerd.protocol.errors import SetupError

CacheDtype = Literal["auto", "float32", "float16"]


class WeightFormat(NamedTuple):
    name: str
    advice: str = ""  # follows its name in `--help`
    # The native kernel's formats for most matrices, and for those whose errors cost the most for their size.
    # None keeps the checkpoint's own.
    matrices: str | None = None
    sensitive_matrices: str | None = None
    cache_dtype: str = "float32"  # the native kernel's default
    gpu_bits: Literal[4, 8] | None = None  # of a weight that torchao has rounded; None if it cannot
    gpu_needs_bfloat16: bool = False


# The most exact comes first.
_TABLE = (
    WeightFormat("none"),
    WeightFormat(
        "int8",
        "takes about half of a 16-bit download and is faster, with almost the same answers",
        matrices="int8",
        sensitive_matrices="int8",
        cache_dtype="float16",
        gpu_bits=8,
    ),
    WeightFormat(
        "int4",
        "takes under a third, and answers are noticeably worse",
        matrices="int4",
        sensitive_matrices="int8",
        cache_dtype="float16",
        gpu_bits=4,
        gpu_needs_bfloat16=True,
    ),
)

WEIGHT_FORMATS = {each.name: each for each in _TABLE}
# Those that round the weights, to save memory.
QUANTIZED = tuple(each.name for each in _TABLE if each.matrices)


def weight_format(name: str) -> WeightFormat:
    if name not in WEIGHT_FORMATS:
        raise SetupError(f"There is no quantisation {name!r}. Choose from {', '.join(WEIGHT_FORMATS)}.")
    return WEIGHT_FORMATS[name]
