"""Reads a span's tensors from a checkpoint into the kernel."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerd.engine.backend import Backend, Floats, Weights
from peerd.engine.native import extension
from peerd.engine.native.architecture import Architecture, declines
from peerd.engine.native.backend import NativeBackend
from peerd.engine.native.formats import EXACT, Formats
from peerd.engine.native.layout import VALUE_BYTES
from peerd.engine.weights import to_float32
from peerd.protocol.engine import Progress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks

# Small enough to be still in the processor's cache when it is repacked.
SLICE_BYTES = 1 << 20
_MOST_SLICES = 32

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_FINAL_NORM = "model.norm.weight"
_BLOCK_NORMS = ("input_layernorm", "post_attention_layernorm")

Shapes = dict[str, tuple[int, ...]]


def declines_weights(weights: Weights, blocks: Blocks) -> str | None:
    """Why the kernel cannot run these blocks of the checkpoint, or None if it can."""
    if reason := declines(weights.config):
        return reason
    model = Architecture.of(weights.config)
    if not Blocks(0, model.blocks).covers(blocks):
        return f"blocks {blocks} are not a part of this model's 0:{model.blocks}"
    for name in _span_shapes(model, blocks, *_end_names(weights, model, blocks)):
        if name not in weights:
            return f"the checkpoint has no tensor named {name}"
        if (dtype := weights.describe(name)[0]) not in VALUE_BYTES:
            return f"the native kernel does not support {name} in {dtype}"
    return None


def load(
    weights: Weights,
    blocks: Blocks,
    *,
    threads: int,
    progress: Progress,
    variant: str | None = None,
    formats: Formats = EXACT,
) -> Backend:
    """Loads `blocks`, with the embedding and the head if they lie at the model's ends."""
    if reason := declines_weights(weights, blocks):
        raise SetupError(reason)
    runnable = extension.variants()
    if variant is not None and variant not in runnable:
        raise SetupError(f"this machine runs the kernel variants {', '.join(runnable)}, not {variant}")
    if not 0 < threads <= 1024:
        raise SetupError(f"the number of threads must be between 1 and 1024, not {threads}")

    model = Architecture.of(weights.config)
    embedding, head = _end_names(weights, model, blocks)
    for name, shape in _span_shapes(model, blocks, embedding, head).items():
        if (found := tuple(weights.describe(name)[1])) != shape:
            raise SetupError(f"{name} has the shape {found}, but config.json implies {shape}")
    if model.tied and embedding and head and _same_values(weights, embedding, head):
        head = embedding

    shapes = _span_shapes(model, blocks, embedding, head)
    norms = {name: to_float32(weights.read(name)) for name, shape in shapes.items() if len(shape) == 1}
    # Mapped all at once, they are neighbours in memory, and even the small ones get huge pages.
    matrices = {
        name: extension.kernel.new_matrix(formats.matrix(name, weights.describe(name)[0]), *shape)
        for name, shape in shapes.items()
        if name not in norms
    }
    variant = variant or runnable[0]
    _fill(matrices, weights, variant, threads, progress)
    tensors: dict[str, Floats | extension.kernel.Matrix] = {**norms, **matrices}
    sizes = (model.width, model.inner, model.heads, model.cache_heads, model.head_size)
    loaded = extension.kernel.new_model(
        (*sizes, model.epsilon, model.frequencies()),
        tuple(
            tuple(tensors[name] for name in _block_shapes(model, block))
            for block in range(blocks.start, blocks.end)
        ),
        matrices[embedding] if embedding else None,
        matrices[head] if head else None,
        norms.get(_FINAL_NORM),
        formats.cache,
        variant,
        threads,
    )
    return NativeBackend(loaded, model, blocks, formats)


def _end_names(weights: Weights, model: Architecture, blocks: Blocks) -> tuple[str | None, str | None]:
    """The tensors that serve as embedding and head, where the span needs them.

    A tied checkpoint may store either or both. If it has both, each end uses its own, as in transformers.
    """
    embedding, head = _EMBEDDING, _HEAD
    if model.tied and _HEAD not in weights:
        head = _EMBEDDING
    elif model.tied and _EMBEDDING not in weights:
        embedding = _HEAD
    return embedding if blocks.start == 0 else None, head if blocks.end == model.blocks else None


def _block_shapes(model: Architecture, block: int) -> Shapes:
    shapes = {**dict.fromkeys(_BLOCK_NORMS, (model.width,)), **model.block_matrices()}
    return {f"model.layers.{block}.{part}.weight": shape for part, shape in shapes.items()}


def _span_shapes(model: Architecture, blocks: Blocks, embedding: str | None, head: str | None) -> Shapes:
    shapes: Shapes = {name: (model.vocabulary, model.width) for name in (embedding, head) if name}
    for block in range(blocks.start, blocks.end):
        shapes |= _block_shapes(model, block)
    if head:
        shapes[_FINAL_NORM] = (model.width,)
    return shapes


def _slices(weights: Weights, name: str) -> Iterator[tuple[int, NDArray[Any]]]:
    dtype, (rows, columns) = weights.describe(name)
    step = max(1, SLICE_BYTES // (columns * VALUE_BYTES[dtype] * 16)) * 16  # whole tiles
    for first in range(0, rows, step):
        yield first, np.ascontiguousarray(weights.read(name, first, min(first + step, rows)))


def _same_values(weights: Weights, one: str, other: str) -> bool:
    return one == other or (
        weights.describe(one) == weights.describe(other)
        and all(
            np.array_equal(ours, theirs)
            for (_, ours), (_, theirs) in zip(_slices(weights, one), _slices(weights, other), strict=True)
        )
    )


def _fill(
    matrices: Mapping[str, extension.kernel.Matrix],
    weights: Weights,
    variant: str,
    threads: int,
    progress: Progress,
) -> None:
    """Reads slices on this thread while others pack them, with a few in memory at a time."""
    described = {name: weights.describe(name) for name in matrices}
    done, total = 0, sum(math.prod(shape) * VALUE_BYTES[dtype] for dtype, shape in described.values())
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
