"""Says whether a model fits some machines, and how to start them, without reading any weights."""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from peerd.engine.choice import (
    EngineOptions,
    NotInstalled,
    choose_path,
    quantization_of,
    wanted_path,
    whole_only,
)
from peerd.engine.engines import footprint
from peerd.engine.files.checkpoint import Checkpoint, outline_checkpoint
from peerd.engine.files.hub_requests import HubUnreachable
from peerd.engine.hardware.bandwidth import bytes_per_second
from peerd.engine.hardware.devices import check_engine_for
from peerd.engine.hardware.resources import usable_cores
from peerd.engine.llamacpp import install_line_for
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import InvalidRequest, SetupError, Unreachable
from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.placing import sharing
from peerd.protocol.placing.placement import CONTEXTS
from peerd.protocol.weight_formats import WEIGHT_FORMATS

# From `bench.speed` and `bench.transformers_path`: how much of the memory's speed an engine uses on a CPU.
_BANDWIDTH_SHARE = {"native": 0.7, "llamacpp": 0.5, "transformers": 0.2}
_HOP_SECONDS = 0.003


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


class SwarmLayout(msgspec.Struct, frozen=True):
    quantization: str
    path: str
    fits: bool
    weights_bytes: int
    tokens: int
    missing_bytes: int  # the memory of one more machine with which it would fit
    machines: list[MachinePlan]
    declined: str | None = None  # why the native kernel does not run it
    tokens_per_second: float | None = None  # of one stream, on processors with this machine's memory speed


class Plan(msgspec.Struct, frozen=True):
    model: str
    blocks: int
    context: int
    needed_tokens: int
    fits: bool
    quantization: str | None  # the most exact that fits
    layouts: list[SwarmLayout]
    unsupported: dict[str, str]  # the reason for each quantisation that has no layout
    notes: list[str]
    bytes_per_second: float | None = None  # at which this machine reads its memory
    local: bool = False  # the model is on this disk, so the others copy it from the first machine


def make_plan(
    model: str,
    memories: Sequence[MachineMemory],
    quantize: str | None,
    max_length: int | None,
    device: str,
    progress: OnProgress,
) -> Plan:
    try:
        checkpoint = outline_checkpoint(model, progress)
        check_engine_for(device, checkpoint)
        bandwidth = bytes_per_second(device, usable_cores()) if device == "cpu" else None
        return _Planner(model, checkpoint, progress, memories, max_length, device, bandwidth).plan(quantize)
    except HubUnreachable as error:
        raise Unreachable(str(error)) from error
    except SetupError as error:
        raise InvalidRequest(str(error)) from error


def _placement_notes(layout: SwarmLayout | None, context: int) -> Iterator[str]:
    if layout and sum(bool(machine.command) for machine in layout.machines) > 1:
        room = min(layout.tokens, context)
        if (aim := next((tokens for tokens in CONTEXTS if tokens <= room), room)) < room:
            yield f"Keep --blocks for this much room. Peers that choose their own aim at {aim:,} tokens."


class _Planner(NamedTuple):
    model: str
    checkpoint: Checkpoint
    progress: OnProgress
    memories: Sequence[MachineMemory]
    max_length: int | None
    device: str
    bandwidth: float | None

    def plan(self, quantize: str | None) -> Plan:
        info = self.checkpoint.info
        if self.max_length and self.max_length > info.context:
            raise SetupError(f"--max-length cannot be above {info.context}, the context of {self.model}.")
        tokens = self.max_length or sharing.least_tokens(info.context)
        layouts: list[SwarmLayout] = []
        unsupported: dict[str, str] = {}
        stored = quantization_of(self.checkpoint, EngineOptions(threads=1))
        choices = WEIGHT_FORMATS if stored == "none" else ("none",)  # Weights are never rounded twice.
        for quantization in (quantize,) if quantize else choices:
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
            [
                *self._llamacpp_notes(layouts[0]),
                *self.checkpoint.advice(len(self.memories)),
                *_placement_notes(next((layout for layout in layouts if layout.fits), None), info.context),
            ],
            self.bandwidth,
            not self.checkpoint.can_download,
        )

    def _llamacpp_notes(self, layout: SwarmLayout) -> Iterator[str]:
        if layout.path != "llamacpp":
            return
        options = EngineOptions(threads=1, device=self.device)
        if reason := whole_only(self.checkpoint, options):
            yield f"One machine must hold all of it: {reason}."
        if self.device not in ("cpu", "mps"):
            yield "What exceeds a card's own memory goes into the RAM, experts first, and is slower."
        try:
            choose_path(self.checkpoint, options)
        except NotInstalled:
            yield f"Each machine needs llama.cpp, which this one lacks: {install_line_for(self.device)}"

    def _layout(self, quantization: str, tokens: int) -> SwarmLayout:
        options = EngineOptions(threads=1, quantize=quantization, device=self.device)
        (path, declined), sizes = wanted_path(self.checkpoint, options), footprint(self.checkpoint, options)
        weights = sizes.weights(Blocks(0, self.checkpoint.info.blocks))
        name = quantization_of(self.checkpoint, options)
        memories = [memory.size for memory in self.memories]
        if whole := whole_only(self.checkpoint, options):
            largest = memories.index(max(memories))
            memories = [size if machine == largest else 0 for machine, size in enumerate(memories)]
        split = sharing.split_blocks(sizes, memories, tokens)
        if split is None:
            missing = sharing.missing_memory(sizes, [] if whole else memories, tokens)
            return SwarmLayout(name, path, False, weights, 0, missing, [], declined)
        founder, *joiners = [machine for machine, blocks in enumerate(split) if blocks]
        flags = ["--device", self.device]  # always named, since a peer's own choice could change the sizes
        flags += [] if quantization == "none" else ["--quantize", quantization]
        flags += ["--max-length", str(self.max_length)] if self.max_length else []
        meeting = {founder: ["--listen", "0.0.0.0"] if joiners else []}
        machines = [
            self._machine(sizes, blocks, memory, flags + meeting.get(machine, ["--pair"]), machine == founder)
            for machine, (blocks, memory) in enumerate(zip(split, self.memories, strict=True))
        ]
        room = min(machine.tokens for machine in machines if machine.tokens)
        speed = self._speed(sizes, path, 1 + len(joiners))
        return SwarmLayout(name, path, True, weights, room, 0, machines, declined, speed)

    def _speed(self, sizes: Footprint, path: str, peers: int) -> float | None:
        if self.bandwidth is None:
            return None
        reading = sharing.bytes_read(sizes) / (self.bandwidth * _BANDWIDTH_SHARE[path])
        return float(f"{1 / (reading + peers * _HOP_SECONDS):.2g}")

    def _machine(
        self, sizes: Footprint, blocks: Blocks | None, memory: MachineMemory, flags: list[str], first: bool
    ) -> MachinePlan:
        if blocks is None:
            return MachinePlan(memory.size)
        share = sharing.share_of(sizes, blocks, memory.size, self.max_length or self.checkpoint.info.context)
        model = f"./{self.model}" if self.model.startswith("-") else self.model
        download = self.checkpoint.download_bytes(blocks, tied=sizes.shared_bytes > 0, progress=self.progress)
        peerd = ["peerd", model] if first else ["peerd"]  # the others get the swarm's model
        return MachinePlan(
            memory.size,
            blocks.start,
            blocks.end,
            share.weights_bytes,
            share.cache_bytes,
            share.tokens,
            0 if first and not self.checkpoint.can_download else download,
            shlex.join([*peerd, "--blocks", str(blocks), "--memory", memory.written, *flags]),
        )
