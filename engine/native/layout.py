"""Asks the kernel which tensors a model's parts take, and what they cost. It needs no weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from peerd.engine.adapters import Layer
from peerd.engine.native import extension
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.caches.sizes import BlockState, CacheSizes
from peerd.engine.native.parts import Experts, Part
from peerd.engine.native.precision import EXACT, Formats
from peerd.protocol.model import Blocks, Footprint

MXFP4 = "mxfp4"


class Cut(NamedTuple):
    """Where an expert's tensor lies in a checkpoint that stacks the experts."""

    stack: str
    expert: int
    experts: int
    layer: int  # of the `layers` that share an expert's rows there
    layers: int
    interleaved: bool  # see `Experts`


class TensorSlot(NamedTuple):
    """A tensor that the kernel takes."""

    role: str  # what the kernel calls it
    name: str  # what the checkpoint calls it
    shape: tuple[int, ...]
    sensitive: bool = False  # its rounding errors cost the most for its size
    exact: bool = False  # it is never rounded
    mxfp4: bool = False
    use: float = 1  # the share of tokens that read it
    cut: Cut | None = None


class PartLayout(NamedTuple):
    part: Part
    slots: list[TensorSlot]
    stacks: list[list[Layer]]  # all its layers, grouped by the input that they read
    state_bytes: int  # of a sequence, for each position
    window: int  # how many of those positions a token reads
    recurrent_bytes: int  # of a sequence, whatever its length
    operations: int  # multiply-adds for a token
    operations_per_position: int  # and more for each position that it looks at


class Layout:
    def __init__(self, model: Architecture, formats: Formats = EXACT) -> None:
        self.model = model
        self.formats = replace(formats, gguf=model.gguf.quantization) if model.gguf else formats
        table = (model.vocabulary, model.width)
        self.embedding = self._end("embedding", table)
        self.head = self._end("head", table)
        self.final_norm = self._end("final_norm", (model.width,))
        # One block for each set of blocks that have the same parts.
        self._examples = {block: index for index, block in enumerate(model.blocks)}
        self._described: dict[int, list[PartLayout]] = {}

    def parts(self, blocks: Blocks) -> list[PartLayout]:
        """In the order in which they run."""
        return [part for block in range(blocks.start, blocks.end) for part in self.block(block)]

    def block(self, index: int) -> list[PartLayout]:
        if index not in self._described:  # a block may have thousands of experts' tensors
            self._described[index] = [self._describe(part, index) for part in self.model.blocks[index]]
        return self._described[index]

    def cache_sizes(self) -> CacheSizes:
        """Only mixers have a state."""
        mixers = {block: self.block(index)[0] for block, index in self._examples.items()}
        in_order = (mixers[block] for block in self.model.blocks)
        states = [BlockState(mixer.state_bytes, mixer.window, mixer.recurrent_bytes) for mixer in in_order]
        return CacheSizes(states, 4 * self.model.width, extension.kernel.page_positions())

    def format_of(self, slot: TensorSlot, stored: str) -> str:
        """The kernel's format for a matrix whose dtype in the checkpoint is `stored`."""
        rounds = self.formats.quantize != "none"
        if slot.mxfp4:
            return f"{MXFP4}-int8" if rounds else MXFP4
        # Kept weights are restored without a look at the checkpoint, and float32 holds any dtype.
        return "float32" if slot.exact and rounds else self.formats.matrix(stored, slot.sensitive)

    def footprint(self, dtype_of: Callable[[TensorSlot], str], examples: Sequence[int] = ()) -> Footprint:
        """Leaves out bfloat16's strays, which depend on the weights.

        `examples` has a block of the same size for each. Without them, blocks with the same parts are so.
        """
        examples = examples or [self._examples[block] for block in self.model.blocks]
        matrix_bytes = cache(extension.kernel.matrix_bytes)

        def size(slot: TensorSlot) -> int:
            if len(slot.shape) == 1:
                return extension.kernel.vector_bytes(*slot.shape)
            rows, columns = slot.shape
            return matrix_bytes(rows, columns, self.format_of(slot, dtype_of(slot)))

        sizes, reads = {}, {}
        for block in set(examples):
            slots = [(size(slot), slot.use) for part in self.block(block) for slot in part.slots]
            sizes[block] = sum(taken for taken, _ in slots)
            reads[block] = round(sum(taken * use for taken, use in slots))
        return Footprint(
            block_bytes=tuple(sizes[block] for block in examples),
            embedding_bytes=size(self.embedding),
            head_bytes=size(self.head) + size(self.final_norm),
            shared_bytes=size(self.head) if self.model.tied else 0,
            cache=self.cache_sizes().shape(),
            read_bytes=sum(map(reads.__getitem__, examples)) // len(examples) if reads != sizes else 0,
        )

    def recipes(self, blocks: Blocks, tensors: Mapping[str, Any]) -> list[extension.kernel.Recipe]:
        """Of the ends that are among `tensors`, then of each part. `tensors` go by their slots' names."""

        def fill(slots: Iterable[TensorSlot]) -> dict[str, Any]:
            return {slot.role: tensors[slot.name] for slot in slots if slot.name in tensors}

        settings = {"vocabulary": self.model.vocabulary, "epsilon": self.model.epsilon} | asdict(
            self.model.ends
        )
        return [
            self._recipe("ends", settings, fill([self.embedding, self.head, self.final_norm])),
            *(self._recipe(part.kind, vars(part), fill(slots)) for part, slots, *_ in self.parts(blocks)),
        ]

    def _recipe(
        self, kind: str, settings: Mapping[str, Any], tensors: Mapping[str, Any]
    ) -> extension.kernel.Recipe:
        settings = {"width": self.model.width, "float16_cache": self.formats.cache == "float16", **settings}
        numbers = [(name, np.array(value, np.float32, ndmin=1)) for name, value in settings.items()]
        return kind, (*numbers, *tensors.items())

    def _end(self, role: str, shape: tuple[int, ...]) -> TensorSlot:
        return TensorSlot(f"{role}.weight", f"{self.model.names[role]}.weight", shape, sensitive=True)

    def _describe(self, part: Part, block: int) -> PartLayout:
        def name(role: str) -> str:
            owner, dot, tensor = role.partition(".")
            return self.model.names[f"{part.kind}.{owner}"].format(block) + dot + tensor

        asked, stacks, *costs = extension.kernel.describe_part(self._recipe(part.kind, vars(part), {}))
        slots = []
        for role, rows, columns, sensitive, exact in asked:
            shape = (rows, columns) if columns else (rows,)
            if isinstance(part, Experts) and "#" in role:
                slots.append(self._expert_slot(part, block, role, shape))
            else:
                slots.append(TensorSlot(role, name(role), shape, sensitive, exact))
        layers = [[Layer(name(role), block, *shape) for role, *shape in stack] for stack in stacks]
        return PartLayout(part, slots, layers, *costs)

    def _expert_slot(self, part: Experts, block: int, role: str, shape: tuple[int, ...]) -> TensorSlot:
        """The role is such as `gate#3.weight`."""
        layer, number, tensor = role.replace("#", ".").split(".")
        layers, cut = ("down",) if layer == "down" else ("gate", "up"), None
        if stack := self.model.names.get(f"experts.stacked_{'_'.join(layers)}"):
            stack = stack.format(block) + ("_bias" if tensor == "bias" else "")
            cut = Cut(stack, int(number), part.experts, layers.index(layer), len(layers), part.interleaved)
        own = self.model.names.get(f"experts.{layer}")
        name = f"{own.format(block, expert=number)}.{tensor}" if own else f"{stack}[{number}, {layer}]"
        mxfp4 = part.mxfp4 and tensor == "weight"
        return TensorSlot(role, name, shape, mxfp4=mxfp4, use=part.chosen / part.experts, cut=cut)
