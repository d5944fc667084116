"""Loads a span into the kernel, from a checkpoint or from the quantised weights that were kept of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from peerd.engine.backend import Backend, Weights
from peerd.engine.files.weights import to_float32
from peerd.engine.native import extension
from peerd.engine.native.architecture import NORMS, Architecture, declines
from peerd.engine.native.backend import NativeBackend
from peerd.engine.native.config import Config
from peerd.engine.native.formats import EXACT, Formats
from peerd.engine.native.layout import VALUE_BYTES
from peerd.engine.native.packing import fill, same_values
from peerd.engine.native.store import Store, packed_bytes
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks

if TYPE_CHECKING:
    from peerd.engine.native.store import Tensor

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_FINAL_NORM = "model.norm.weight"

Shapes = dict[str, tuple[int, ...]]
# A part is a block or a piece of an end: what a span has either all of or none of.
Parts = dict[str, Shapes]


def declines_weights(weights: Weights, blocks: Blocks) -> str | None:
    """Why the kernel cannot run these blocks of the checkpoint, or None if it can."""
    try:
        model = _architecture(weights.config, blocks)
    except SetupError as error:
        return str(error)
    return _declines_tensors(weights, model, _shapes(_parts(model, blocks)))


def load(
    weights: Weights,
    blocks: Blocks,
    *,
    threads: int,
    progress: OnProgress,
    variant: str | None = None,
    formats: Formats = EXACT,
) -> Backend:
    """Loads `blocks`, with the embedding and the head if they lie at the model's ends."""
    span = _Span(weights.config, blocks, formats, threads, variant)
    span.read(weights, progress)
    return span.backend()


def load_kept(
    config: Config,
    digest: str,
    open_weights: Callable[[], Weights],
    blocks: Blocks,
    *,
    threads: int,
    progress: OnProgress,
    formats: Formats,
) -> Backend:
    """Like `load`, for quantised formats. It quantises only what is not on disk, and keeps that."""
    span, store = _Span(config, blocks, formats, threads, None), Store(digest, formats)
    span.restore(store, progress)
    if missing := span.missing():
        span.read(open_weights(), progress)
        span.keep(store, missing, progress)
    return span.backend()


class _Span:
    """A span's tensors while they are gathered."""

    def __init__(
        self, config: Config, blocks: Blocks, formats: Formats, threads: int, variant: str | None
    ) -> None:
        self._model = _architecture(config, blocks)
        runnable = extension.variants()
        if variant is not None and variant not in runnable:
            raise SetupError(f"this machine runs the kernel variants {', '.join(runnable)}, not {variant}")
        if not 0 < threads <= 1024:
            raise SetupError(f"the number of threads must be between 1 and 1024, not {threads}")
        self._blocks, self._formats, self._threads = blocks, formats, threads
        self._variant = variant or runnable[0]
        self._parts = _parts(self._model, blocks)
        self._may_share = self._model.tied and {"embedding", "head"} <= self._parts.keys()
        self._tensors: dict[str, Tensor] = {}

    def missing(self) -> Parts:
        return {part: shapes for part, shapes in self._parts.items() if shapes.keys() - self._tensors.keys()}

    def restore(self, store: Store, progress: OnProgress) -> None:
        """Takes each part that the store holds intact."""
        shared = self._may_share and store.same("embedding", "head")
        parts = {part: shapes for part, shapes in self._parts.items() if not (shared and part == "head")}
        tensors = self._allocate(_shapes(parts), lambda _: self._formats.quantize)
        done, total = 0, sum(map(packed_bytes, tensors.values()))
        pool = ThreadPoolExecutor(self._threads, "peerd-restore")
        try:
            intact = pool.map(
                lambda part: store.restore(part, [tensors[name] for name in parts[part]]), parts
            )
            for shapes, usable in zip(parts.values(), intact, strict=True):
                if usable:
                    self._tensors |= {name: tensors[name] for name in shapes}
                    done += sum(packed_bytes(tensors[name]) for name in shapes)
                    progress("Loading quantised weights", done, total)
        finally:
            pool.shutdown(cancel_futures=True)
        if shared and _EMBEDDING in self._tensors:
            self._tensors[_HEAD] = self._tensors[_EMBEDDING]

    def read(self, weights: Weights, progress: OnProgress) -> None:
        """Takes all that is missing from the checkpoint."""
        shapes = _shapes(self.missing())
        if reason := _declines_tensors(weights, self._model, shapes):
            raise SetupError(reason)
        sources = {name: _source(weights, self._model, name) for name in _shapes(self._parts)}
        for name, shape in shapes.items():
            if (found := tuple(weights.describe(sources[name])[1])) != shape:
                raise SetupError(f"{sources[name]} has the shape {found}, but config.json implies {shape}")
        # Of two equal tables, one that is missing becomes the other.
        twin, table = (_HEAD, _EMBEDDING) if _HEAD in shapes else (_EMBEDDING, _HEAD)
        shared = self._may_share and twin in shapes and same_values(weights, sources[twin], sources[table])
        if shared:
            del shapes[twin]

        tensors = self._allocate(shapes, lambda name: weights.describe(sources[name])[0])
        matrices = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, np.ndarray):
                tensor[:] = to_float32(weights.read(name))
            else:
                matrices[sources[name]] = tensor
        fill(matrices, weights, self._variant, self._threads, progress)
        self._tensors |= tensors
        if shared:
            self._tensors[twin] = self._tensors[table]

    def keep(self, store: Store, parts: Parts, progress: OnProgress) -> None:
        done, total = 0, sum(packed_bytes(self._tensors[name]) for name in _shapes(parts))
        for part, shapes in parts.items():
            tensors = [self._tensors[name] for name in shapes]
            if not store.keep(part, tensors):
                return
            done += sum(map(packed_bytes, tensors))
            progress("Saving quantised weights", done, total)

    def backend(self) -> Backend:
        model = self._model
        sizes = (model.width, model.inner, model.heads, model.cache_heads, model.head_size)
        vectors = {name: each for name, each in self._tensors.items() if isinstance(each, np.ndarray)}
        matrices = {name: each for name, each in self._tensors.items() if not isinstance(each, np.ndarray)}

        def block(index: int) -> tuple[object, ...]:
            prefix = f"model.layers.{index}"
            norms = [vectors.get(f"{prefix}.{name}.weight") for name in NORMS]
            linears = [
                (matrices[f"{prefix}.{name}.weight"], vectors.get(f"{prefix}.{name}.bias"))
                for name in model.block_matrices()
            ]
            return (model.windows[index], *norms, *linears)

        loaded = extension.kernel.new_model(
            (*sizes, model.epsilon, model.rope.frequencies, model.rope.scale),
            tuple(map(block, range(self._blocks.start, self._blocks.end))),
            matrices.get(_EMBEDDING),
            matrices.get(_HEAD),
            vectors.get(_FINAL_NORM),
            self._formats.cache,
            self._variant,
            self._threads,
        )
        return NativeBackend(loaded, model, self._blocks, self._formats)

    def _allocate(self, shapes: Shapes, dtype_of: Callable[[str], str]) -> dict[str, Tensor]:
        """Mapped all at once, matrices are neighbours in memory, and even the small ones get huge pages."""
        return {
            name: np.empty(shape, np.float32)
            if len(shape) == 1
            else extension.kernel.new_matrix(self._formats.matrix(name, dtype_of(name)), *shape)
            for name, shape in shapes.items()
        }


def _architecture(config: Config, blocks: Blocks) -> Architecture:
    if reason := declines(config):
        raise SetupError(reason)
    model = Architecture.of(config)
    if not Blocks(0, model.blocks).covers(blocks):
        raise SetupError(f"blocks {blocks} are not a part of this model's 0:{model.blocks}")
    return model


def _parts(model: Architecture, blocks: Blocks) -> Parts:
    parts: Parts = {}
    if blocks.start == 0:
        parts["embedding"] = {_EMBEDDING: (model.vocabulary, model.width)}
    if blocks.end == model.blocks:
        parts["head"] = {_HEAD: (model.vocabulary, model.width)}
        parts["final-norm"] = {_FINAL_NORM: (model.width,)}
    for block in range(blocks.start, blocks.end):
        parts[f"block-{block}"] = {
            f"model.layers.{block}.{name}": shape for name, shape in model.block_tensors().items()
        }
    return parts


def _shapes(parts: Mapping[str, Shapes]) -> Shapes:
    return {name: shape for shapes in parts.values() for name, shape in shapes.items()}


def _source(weights: Weights, model: Architecture, name: str) -> str:
    """A tied checkpoint may store either table or both. With both, each end uses its own."""
    if model.tied and name not in weights:
        return {_HEAD: _EMBEDDING, _EMBEDDING: _HEAD}.get(name, name)
    return name


def _declines_tensors(weights: Weights, model: Architecture, shapes: Shapes) -> str | None:
    for name in (_source(weights, model, name) for name in shapes):
        if name not in weights:
            return f"the checkpoint has no tensor named {name}"
        if (dtype := weights.describe(name)[0]) not in VALUE_BYTES:
            return f"the native kernel does not support {name} in {dtype}"
    return None
