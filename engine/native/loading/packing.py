"""Reads a checkpoint's matrices in slices, and packs them into the kernel's."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerd.engine.backend import Weights
from peerd.engine.files.gguf.storage import BLOCK_TYPES
from peerd.engine.files.weights import STORAGE
from peerd.engine.native import extension
from peerd.engine.native.layout import MXFP4
from peerd.engine.native.loading.stacked import MXFP4_BYTES, MXFP4_COLUMNS
from peerd.protocol.engine import OnProgress

# Small enough to be still in the processor's cache when it is repacked.
SLICE_BYTES = 1 << 20
_MOST_SLICES = 32
_BLOCKS = {**BLOCK_TYPES, MXFP4: (MXFP4_COLUMNS, MXFP4_BYTES)}


def _row_bytes(dtype: str, columns: int) -> int:
    values, size = _BLOCKS.get(dtype) or (1, STORAGE[dtype].itemsize)
    return columns // values * size


def _slices(weights: Weights, name: str) -> Iterator[tuple[int, NDArray[Any]]]:
    dtype, (rows, columns) = weights.describe(name)
    count = max(1, SLICE_BYTES // (_row_bytes(dtype, columns) * 16)) * 16  # whole tiles
    for first in range(0, rows, count):
        yield first, np.ascontiguousarray(weights.read(name, first, min(first + count, rows)))


def same_values(weights: Weights, one: str, other: str) -> bool:
    return one == other or (
        weights.describe(one) == weights.describe(other)
        and all(
            np.array_equal(ours, theirs)
            for (_, ours), (_, theirs) in zip(_slices(weights, one), _slices(weights, other), strict=True)
        )
    )


def fill(
    matrices: Mapping[str, extension.kernel.Matrix],
    weights: Weights,
    variant: str,
    threads: int,
    progress: OnProgress,
) -> None:
    """Reads slices on this thread while others pack them, with a few in memory at a time."""
    described = {name: weights.describe(name) for name in matrices}
    done, total = 0, sum(rows * _row_bytes(dtype, columns) for dtype, (rows, columns) in described.values())
    packing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(threads, "peerd-pack") as pool:
        for name, matrix in matrices.items():
            for first, rows in _slices(weights, name):
                packing.append(
                    pool.submit(extension.kernel.pack, matrix, first, described[name][0], rows, variant)
                )
                if len(packing) > min(2 * threads, _MOST_SLICES):
                    packing.popleft().result()
                done += rows.nbytes
                progress("Loading weights", done, total)
        for future in packing:
            future.result()
