"""The memory that the kernel takes, known without building it. Mirrors `src/matrix.h` and `src/cache.h`."""

from collections.abc import Mapping
from typing import Any

from peerd.engine.native.architecture import Architecture
from peerd.engine.native.formats import EXACT, Formats
from peerd.protocol.errors import SetupError
from peerd.protocol.model import CacheShape, Footprint

VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

_LANES = 16
_PANEL_ROWS = 64
_PAGE_POSITIONS = 64
_GROUP_COLUMNS = 64
_GROUP_BYTES = {"int8": 64 + 2, "int4": 32 + 2}  # the codes and their scale
_SCALE_BYTES, _BUNDLE_COLUMNS, _BUNDLE_BYTES = 2, 8, 12  # of a row in bfloat16
_FACTOR_BYTES = 4 + 4  # of a key and a value


def footprint(config: Mapping[str, Any], dtype: str, formats: Formats = EXACT) -> Footprint:
    """For a checkpoint whose matrices are stored as `dtype`."""
    if dtype not in VALUE_BYTES:
        raise SetupError(f"the native kernel does not support weights in {dtype}")
    model = Architecture.of(config)
    block = sum(
        _vector_bytes(*shape)
        if len(shape) == 1
        else matrix_bytes(shape[0], shape[1], formats.matrix(name, dtype))
        for name, shape in model.block_tensors().items()
    )
    table = matrix_bytes(model.vocabulary, model.width, formats.matrix("lm_head", dtype))
    return Footprint(
        block_bytes=(block,) * model.blocks,
        embedding_bytes=table,
        head_bytes=table + _vector_bytes(model.width),
        shared_bytes=table if model.tied else 0,
        cache=cache_shape(model, formats),
    )


def cache_shape(model: Architecture, formats: Formats) -> CacheShape:
    numbers = model.head_size + _round_up(model.head_size, _LANES)
    head_bytes = numbers * VALUE_BYTES[formats.cache] + (_FACTOR_BYTES if formats.cache == "float16" else 0)
    return CacheShape(
        block_bytes=model.cache_heads * head_bytes, output_bytes=4 * model.width, page=_PAGE_POSITIONS
    )


def _vector_bytes(length: int) -> int:
    return 4 * _round_up(length, _LANES)


def matrix_bytes(rows: int, columns: int, dtype: str) -> int:
    """Leaves out bfloat16's strays, which depend on the weights."""
    if dtype in _GROUP_BYTES:
        return _round_up(rows, _PANEL_ROWS) * -(-columns // _GROUP_COLUMNS) * _GROUP_BYTES[dtype]
    if dtype == "bfloat16":
        return _round_up(rows, _PANEL_ROWS) * (_SCALE_BYTES + -(-columns // _BUNDLE_COLUMNS) * _BUNDLE_BYTES)
    return _round_up(rows, _PANEL_ROWS) * _round_up(columns * VALUE_BYTES[dtype], 4)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
