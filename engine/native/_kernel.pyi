"""The compiled module. Blocks count from the span's first, and a bad argument raises `ValueError`."""

from typing import Any, NewType, TypeAlias

from numpy.typing import NDArray

from peerd.engine.backend import Floats

Matrix = NewType("Matrix", object)
Model = NewType("Model", object)
Cache = NewType("Cache", object)
Backward = NewType("Backward", object)

# A part's kind, then its settings and tensors by name. See `src/parts/recipe.h`.
Recipe: TypeAlias = tuple[str, tuple[tuple[str, Floats | Matrix], ...]]

def variants() -> list[str]: ...
def stored_formats() -> list[str]:
    """The dtypes that `pack` takes."""

def page_positions() -> int: ...
def vector_bytes(size: int, /) -> int: ...
def matrix_bytes(rows: int, columns: int, dtype: str, /) -> int: ...
def describe_part(
    recipe: Recipe, /
) -> tuple[list[tuple[str, int, int, bool, bool]], list[list[tuple[str, int, int]]], int, int, int, int, int]:
    """From its settings alone: its slots, its stacks, and the first five numbers of its `Cost`."""

def new_matrix(dtype: str, rows: int, columns: int, /) -> Matrix: ...
def pack(matrix: Matrix, first: int, dtype: str, rows: NDArray[Any], variant: str, /) -> None: ...
def packed_bytes(matrix: Matrix, /) -> int: ...
def read_packed(matrix: Matrix, offset: int, out: bytearray, /) -> None: ...
def write_packed(matrix: Matrix, offset: int, packed: bytes, /) -> None: ...
def new_model(ends: Recipe, parts: tuple[Recipe, ...], variant: str, threads: int, /) -> Model: ...
def add_adapter(model: Model, stacks: tuple[tuple[Matrix | None, tuple[Matrix | None, ...]], ...], /) -> int:
    """Each stack is a `down` matrix and its layers' `up` matrices. Returns the adapter's number."""

def new_cache(
    model: Model, first: int, end: int, adapter: int = 0, window: int = 0, pages: int = 0, /
) -> Cache:
    """See `src/ops/cache.h`, also for the next three."""

def copy_prefix(model: Model, source: Cache, target: Cache, length: int, /) -> int: ...
def truncate(model: Model, cache: Cache, length: int, /) -> int: ...
def keep_snapshots(model: Model, cache: Cache, lengths: tuple[int, ...], /) -> None: ...
def embed(model: Model, ids: tuple[int, ...], hidden: Floats, /) -> None: ...
def forward(model: Model, batch: tuple[tuple[Cache, int, int], ...], hidden: Floats, /) -> None:
    """Each sequence is a cache, a position and a count of rows. `hidden` is changed in place."""

def logits(model: Model, hidden: Floats, out: Floats, /) -> None: ...
def backward_bytes(model: Model, /) -> tuple[int, int, int]:
    """What a record takes for each token; then what a `Backward` takes, for each token and besides."""

def backward_stages(model: Model, block: int, /) -> tuple[int, int, int]:
    """Where the stages end that fill the record, that give the output, and that go back."""

def new_backward(model: Model, lengths: tuple[int, ...], /) -> Backward: ...
def run_stage(
    backward: Backward, stage: int, block: int, record: Floats, hidden: Floats, first: int, end: int, /
) -> None:
    """See `src/span/backward.h`."""
