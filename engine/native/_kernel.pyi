"""The compiled module. Blocks count from the span's first, and a bad argument raises `ValueError`."""

from typing import Any, NewType, TypeAlias

from numpy.typing import NDArray

from peerd.engine.backend import Floats

Matrix = NewType("Matrix", object)
Model = NewType("Model", object)
Cache = NewType("Cache", object)
Backward = NewType("Backward", object)

# Width, inner width, heads, key-value heads, head size, the norms' epsilon, RoPE's frequencies and scale.
_Shape: TypeAlias = tuple[int, int, int, int, int, float, Floats, float]
# The window; the attention, MLP, query and key norms; then a matrix and a bias for each of query, key, value,
# output, gate, up and down. The last two norms and the biases may be None.
_Block: TypeAlias = tuple[object, ...]

def variants() -> list[str]: ...
def new_matrix(dtype: str, rows: int, columns: int, /) -> Matrix: ...
def pack(matrix: Matrix, first: int, dtype: str, rows: NDArray[Any], variant: str, /) -> None: ...
def packed_bytes(matrix: Matrix, /) -> int: ...
def read_packed(matrix: Matrix, offset: int, out: bytearray, /) -> None: ...
def write_packed(matrix: Matrix, offset: int, packed: bytes, /) -> None: ...
def new_model(
    shape: _Shape,
    blocks: tuple[_Block, ...],
    embedding: Matrix | None,
    head: Matrix | None,
    final_norm: Floats | None,
    cache_dtype: str,
    variant: str,
    threads: int,
    /,
) -> Model: ...
def add_adapter(model: Model, stacks: tuple[tuple[Matrix | None, tuple[Matrix | None, ...]], ...], /) -> int:
    """Each stack is a `down` matrix and its layers' `up` matrices. Returns the adapter's number."""

def new_cache(model: Model, first: int, end: int, adapter: int = 0, /) -> Cache: ...
def copy_prefix(model: Model, source: Cache, target: Cache, length: int, /) -> None: ...
def truncate(model: Model, cache: Cache, length: int, /) -> None: ...
def embed(model: Model, ids: tuple[int, ...], hidden: Floats, /) -> None: ...
def forward(model: Model, batch: tuple[tuple[Cache, int, int], ...], hidden: Floats, /) -> None:
    """Each sequence is a cache, a position and a count of rows. `hidden` is changed in place."""

def logits(model: Model, hidden: Floats, out: Floats, /) -> None: ...
def backward_bytes(model: Model, /) -> tuple[int, int, int]:
    """What a record takes for each token; then what a `Backward` takes, for each token and besides."""

def new_backward(model: Model, lengths: tuple[int, ...], /) -> Backward: ...
def run_stage(
    backward: Backward, stage: int, block: int, record: Floats, hidden: Floats, first: int, end: int, /
) -> None:
    """See `src/backward.h`."""
