"""Says whether a model fits some machines, and how to start them, without reading any weights."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from peerd.engine.engines import EngineOptions, choose_path, footprint
from peerd.engine.files.checkpoint import WEIGHTS, Checkpoint, outline_checkpoint
from peerd.engine.files.hub_requests import HubUnreachable
from peerd.engine.files.shards import files_of_span
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import InvalidRequest, SetupError, Unreachable
from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.placing import sharing

Quantization = Literal["none", "int8", "int4"]

_MOST_EXACT_FIRST: tuple[Quantization, ...] = ("none", "int8", "int4")


class MachineMemory(NamedTuple):
    size: int
    written: str


class MachinePlan(msgspec.Struct, frozen=True):
    """A machine that holds nothing has only its memory."""

    memory_bytes: int
    start: int | None = None
    end: int | None = None
    weights_bytes: int | None = None
    cache_bytes: int | None = None
    tokens: int | None = None
    download_bytes: int | None = None  # None too if the files' sizes are not known
    command: str | None = None


class Layout(msgspec.Struct, frozen=True):
    quantization: Quantization
    path: str
    fits: bool
    weights_bytes: int
    tokens: int
    missing_bytes: int  # the memory of one more machine with which it would fit
    machines: list[MachinePlan]


class Plan(msgspec.Struct, frozen=True):
    model: str
    blocks: int
    context: int
    needed_tokens: int
    fits: bool
    quantization: Quantization | None  # the most exact that fits
    layouts: list[Layout]
    unsupported: dict[str, str]  # the reason for each quantisation that has no layout
    notes: list[str]


def make_plan(
    model: str,
    memories: Sequence[MachineMemory],
    quantize: Quantization | None,
    max_length: int | None,
    device: str,
    progress: OnProgress,
) -> Plan:
    try:
        checkpoint = outline_checkpoint(model, progress)
        sizes = checkpoint.source.sizes(checkpoint.weight_files, progress)
        return _Planner(model, checkpoint, sizes, memories, max_length, device).plan(quantize)
    except HubUnreachable as error:
        raise Unreachable(str(error)) from error
    except SetupError as error:
        raise InvalidRequest(str(error)) from error


class _Planner(NamedTuple):
    model: str
    checkpoint: Checkpoint
    file_sizes: Mapping[str, int]
    memories: Sequence[MachineMemory]
    max_length: int | None
    device: str

    def plan(self, quantize: Quantization | None) -> Plan:
        info = self.checkpoint.info
        if self.max_length and self.max_length > info.context:
            raise SetupError(f"--max-length cannot be above {info.context}, the context of {self.model}.")
        tokens = self.max_length or sharing.least_tokens(info.context)
        layouts: list[Layout] = []
        unsupported: dict[str, str] = {}
        for quantization in (quantize,) if quantize else _MOST_EXACT_FIRST:
            try:
                layouts.append(self._layout(quantization, tokens))
            except SetupError as error:
                if not layouts:  # The model itself is refused, or the one quantisation that was asked for.
                    raise
                unsupported[quantization] = str(error)
        best = next((layout.quantization for layout in layouts if layout.fits), None)
        return Plan(
            self.model,
            info.blocks,
            info.context,
            tokens,
            bool(best),
            best,
            layouts,
            unsupported,
            self._notes(),
        )

    def _layout(self, quantization: Quantization, tokens: int) -> Layout:
        options = EngineOptions(threads=1, quantize=quantization, device=self.device)
        path, sizes = choose_path(self.checkpoint, options)[0], footprint(self.checkpoint, options)
        weights = sizes.weights(Blocks(0, self.checkpoint.info.blocks))
        memories = [memory.size for memory in self.memories]
        split = sharing.split_blocks(sizes, memories, tokens)
        if split is None:
            missing = sharing.missing_memory(sizes, memories, tokens)
            return Layout(quantization, path, False, weights, 0, missing, [])
        founder, *joiners = [machine for machine, blocks in enumerate(split) if blocks]
        flags = ["--device", self.device]  # always named, since a peer's own choice could change the sizes
        flags += [] if quantization == "none" else ["--quantize", quantization]
        flags += ["--max-length", str(self.max_length)] if self.max_length else []
        meeting = {founder: ["--listen", "0.0.0.0"] if joiners else []}
        machines = [
            self._machine(sizes, blocks, memory, flags + meeting.get(machine, ["--join", "INVITE"]))
            for machine, (blocks, memory) in enumerate(zip(split, self.memories, strict=True))
        ]
        room = min(machine.tokens for machine in machines if machine.tokens)
        return Layout(quantization, path, True, weights, room, 0, machines)

    def _machine(
        self, sizes: Footprint, blocks: Blocks | None, memory: MachineMemory, flags: list[str]
    ) -> MachinePlan:
        if blocks is None:
            return MachinePlan(memory.size)
        share = sharing.share_of(sizes, blocks, memory.size, self.max_length or self.checkpoint.info.context)
        model = f"./{self.model}" if self.model.startswith("-") else self.model
        return MachinePlan(
            memory.size,
            blocks.start,
            blocks.end,
            share.weights_bytes,
            share.cache_bytes,
            share.tokens,
            self._download_bytes(blocks, tied=sizes.shared_bytes > 0),
            shlex.join(["peerd", model, "--blocks", str(blocks), "--memory", memory.written, *flags]),
        )

    def _download_bytes(self, blocks: Blocks, *, tied: bool) -> int | None:
        shards, total = self.checkpoint.shards, self.checkpoint.info.blocks
        files = files_of_span(shards, blocks, total, tied=tied) if shards else {WEIGHTS}
        return sum(self.file_sizes[file] for file in files) if files <= self.file_sizes.keys() else None

    def _notes(self) -> list[str]:
        if self.checkpoint.shards:
            return []
        if WEIGHTS not in self.checkpoint.source.files:
            return [f"{self.model} has no weights yet. The peers will need them, and the tokenizer."]
        if len(self.memories) > 1:
            return [
                "The weights are one file, so each machine keeps all of it on disk, but loads only its part."
            ]
        return []
