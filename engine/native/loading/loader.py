"""Loads a span into the kernel, from a checkpoint or from the quantised weights that were kept of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from peerd.engine.backend import Backend, Weights
from peerd.engine.files.weights import STORAGE, to_float32
from peerd.engine.native import extension
from peerd.engine.native.architecture import Architecture, declines
from peerd.engine.native.backend import NativeBackend
from peerd.engine.native.config_keys import Config
from peerd.engine.native.layout import MXFP4, Layout, TensorSlot
from peerd.engine.native.loading.gguf_places import Placed, Places
from peerd.engine.native.loading.packing import fill, same_values
from peerd.engine.native.loading.stacked import Unstacked
from peerd.engine.native.loading.store import Store, packed_bytes
from peerd.engine.native.precision import EXACT, Formats
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, Footprint

if TYPE_CHECKING:
    from peerd.engine.native.loading.store import Tensor

# By the name of its kept file. A unit is a block or one tensor of an end: a span has all of it or none.
Units = dict[str, list[TensorSlot]]


def footprint(config: Config, dtype: str = "float32", formats: Formats = EXACT) -> Footprint:
    """For a checkpoint whose matrices are stored as `dtype`. A GGUF file's config has each one's own type."""
    if dtype not in STORAGE:
        raise SetupError(f"the native kernel does not support weights in {dtype}")
    layout = Layout(Architecture.of(config), formats)
    return (
        Places(layout, layout.model.gguf).footprint()
        if layout.model.gguf
        else layout.footprint(lambda _: dtype)
    )


def declines_gguf(config: Config) -> str | None:
    """Why the kernel cannot run the tensors that a GGUF file's config lists, or None if it can."""
    if reason := declines(config):
        return reason
    try:
        footprint(config)
    except SetupError as error:
        return str(error)
    return None


def declines_weights(weights: Weights, blocks: Blocks) -> str | None:
    """Why the kernel cannot run these blocks of the checkpoint, or None if it can."""
    try:
        layout = _layout(weights.config, blocks)
    except SetupError as error:
        return str(error)
    if layout.model.gguf:
        return declines_gguf(weights.config)
    slots = _slots(_units(layout, blocks))
    return _declines_tensors(Unstacked(weights, slots.values()), layout, slots)


def stored_dtype(weights: Weights, blocks: Blocks) -> str:
    """Of the checkpoint's matrices in these blocks, going by the first block's last one of floats."""
    slots = _layout(weights.config, blocks).block(blocks.start)[-1].slots
    last = [slot for slot in slots if len(slot.shape) == 2 and not slot.mxfp4][-1]
    return Unstacked(weights, [last]).describe(last.name)[0]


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
        self._layout = _layout(config, blocks, formats)
        runnable = extension.variants()
        if variant is not None and variant not in runnable:
            raise SetupError(f"this machine runs the kernel variants {', '.join(runnable)}, not {variant}")
        if not 0 < threads <= 1024:
            raise SetupError(f"the number of threads must be between 1 and 1024, not {threads}")
        self._blocks, self._threads = blocks, threads
        self._variant = variant or runnable[0]
        self._units = _units(self._layout, blocks)
        self._embedding, self._head = self._layout.embedding.name, self._layout.head.name
        self._may_share = self._layout.model.tied and {"embedding", "head"} <= self._units.keys()
        self._tensors: dict[str, Tensor] = {}

    def missing(self) -> Units:
        return {unit: slots for unit, slots in self._units.items() if slots[0].name not in self._tensors}

    def restore(self, store: Store, progress: OnProgress) -> None:
        """Takes each unit that the store holds intact."""
        shared = self._may_share and store.same("embedding", "head")
        units = {unit: slots for unit, slots in self._units.items() if not (shared and unit == "head")}
        tensors = self._allocate(_slots(units), lambda _: self._layout.formats.quantize)
        done, total = 0, sum(map(packed_bytes, tensors.values()))
        pool = ThreadPoolExecutor(self._threads, "peerd-restore")
        try:
            intact = pool.map(
                lambda unit: store.restore(unit, [tensors[slot.name] for slot in units[unit]]), units
            )
            for slots, usable in zip(units.values(), intact, strict=True):
                if usable:
                    self._tensors |= {slot.name: tensors[slot.name] for slot in slots}
                    done += sum(packed_bytes(tensors[slot.name]) for slot in slots)
                    progress("Loading quantised weights", done, total)
        finally:
            pool.shutdown(cancel_futures=True)
        if shared and self._embedding in self._tensors:
            self._tensors[self._head] = self._tensors[self._embedding]

    def read(self, weights: Weights, progress: OnProgress) -> None:
        """Takes all that is missing from the checkpoint."""
        slots = _slots(self.missing())
        if storage := self._layout.model.gguf:
            weights = Placed(weights, Places(self._layout, storage).of_span(self._blocks))
        else:
            weights = Unstacked(weights, slots.values())
            if reason := _declines_tensors(weights, self._layout, slots):
                raise SetupError(reason)
        sources = {name: _source(weights, self._layout, name) for name in _slots(self._units)}
        for name, slot in slots.items():
            found = tuple(weights.describe(sources[name])[1])
            if slot.shape not in (found, (math.prod(found),)):  # a convolution's filters are one vector
                raise SetupError(
                    f"{sources[name]} has the shape {found}, but config.json implies {slot.shape}"
                )
        # Of two equal tables, one that is missing becomes the other.
        twin, table = (self._head, self._embedding) if self._head in slots else (self._embedding, self._head)
        shared = self._may_share and twin in slots and same_values(weights, sources[twin], sources[table])
        if shared:
            del slots[twin]

        tensors = self._allocate(slots, lambda name: weights.describe(sources[name])[0])
        matrices = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, np.ndarray):
                tensor[:] = to_float32(weights.read(name)).ravel()
            else:
                matrices[sources[name]] = tensor
        fill(matrices, weights, self._variant, self._threads, progress)
        self._tensors |= tensors
        if shared:
            self._tensors[twin] = self._tensors[table]

    def keep(self, store: Store, units: Units, progress: OnProgress) -> None:
        done, total = 0, sum(packed_bytes(self._tensors[name]) for name in _slots(units))
        for unit, slots in units.items():
            tensors = [self._tensors[slot.name] for slot in slots]
            if not store.keep(unit, tensors):
                return
            done += sum(map(packed_bytes, tensors))
            progress("Saving quantised weights", done, total)

    def backend(self) -> Backend:
        ends, *parts = self._layout.recipes(self._blocks, self._tensors)
        model = extension.kernel.new_model(ends, tuple(parts), self._variant, self._threads)
        return NativeBackend(model, self._layout, self._blocks)

    def _allocate(self, slots: Mapping[str, TensorSlot], dtype_of: Callable[[str], str]) -> dict[str, Tensor]:
        """Mapped all at once, matrices are neighbours in memory, and even the small ones get huge pages."""
        return {
            name: np.empty(slot.shape, np.float32)
            if len(slot.shape) == 1
            else extension.kernel.new_matrix(self._layout.format_of(slot, dtype_of(name)), *slot.shape)
            for name, slot in slots.items()
        }


def _layout(config: Config, blocks: Blocks, formats: Formats = EXACT) -> Layout:
    if reason := declines(config):
        raise SetupError(reason)
    model = Architecture.of(config)
    if not Blocks(0, len(model.blocks)).covers(blocks):
        raise SetupError(f"blocks {blocks} are not a part of this model's 0:{len(model.blocks)}")
    return Layout(model, formats)


def _units(layout: Layout, blocks: Blocks) -> Units:
    units: Units = {}
    if blocks.start == 0:
        units["embedding"] = [layout.embedding]
    if blocks.end == len(layout.model.blocks):
        units |= {"head": [layout.head], "final-norm": [layout.final_norm]}
    for block in range(blocks.start, blocks.end):
        slots = [slot for part in layout.block(block) for slot in part.slots]
        units[f"block-{block}"] = sorted(slots, key=_place_in_file)
    return units


def _place_in_file(slot: TensorSlot) -> tuple[bool, int, bool]:
    """A kept block holds its parts' own norms, then other norms, matrices and biases."""
    return slot.role.endswith(".bias"), len(slot.shape), slot.role != "norm.weight"


def _slots(units: Units) -> dict[str, TensorSlot]:
    return {slot.name: slot for slots in units.values() for slot in slots}


def _source(weights: Weights, layout: Layout, name: str) -> str:
    """A tied checkpoint may store either table or both. With both, each end uses its own."""
    if layout.model.tied and name not in weights:
        embedding, head = layout.embedding.name, layout.head.name
        return {head: embedding, embedding: head}.get(name, name)
    return name


def _declines_tensors(weights: Weights, layout: Layout, slots: Mapping[str, TensorSlot]) -> str | None:
    experts_dtypes = set()
    for slot in slots.values():
        name = _source(weights, layout, slot.name)
        if name not in weights:
            return f"the checkpoint has no tensor named {name}"
        if (dtype := weights.describe(name)[0]) not in ([MXFP4] if slot.mxfp4 else STORAGE):
            return f"the native kernel does not support {name} in {dtype}"
        if "#" in slot.role and len(slot.shape) == 2:
            experts_dtypes.add(dtype)
            if len(experts_dtypes) > 1:
                return f"the native kernel does not support {name} in another dtype than the other experts"
    return None
