"""Finds the devices that a peer may use. Where there is plainly no GPU, torch is not imported."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from peerd.engine.engines import GGUF_ON_CPU, EngineOptions, device_declines
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.gguf.storage import is_gguf
from peerd.engine.hardware.resources import usable_memory
from peerd.protocol.errors import SetupError

log = structlog.get_logger()

DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL2, AMD

# Left out of the plan, for activations, the libraries' workspaces and the allocator's waste.
WORKING_BYTES = 1 << 30
WORKING_FRACTION = 0.08


@dataclass(frozen=True)
class Device:
    name: str  # "cpu", "cuda:N" or "mps"
    free_bytes: int | None  # what weights and cache may take; None for the CPU


CPU = Device("cpu", None)


def choose_devices(wanted: Sequence[str], checkpoint: Checkpoint, options: EngineOptions) -> list[Device]:
    """Each device once, in the order asked for. "cuda" stands for every CUDA device."""
    if is_gguf(checkpoint.config):
        return [_cpu_for_gguf(wanted or ["auto"], checkpoint)]
    chosen: dict[str, Device] = {}
    for name in wanted or ["auto"]:
        devices = _best(options) if name == "auto" else _named(name)
        for device in devices:
            if reason := device_declines(replace(options, device=device.name)):
                raise SetupError(f"{device.name} cannot run {checkpoint.info.manifest.name}: {reason}.")
            chosen.setdefault(device.name, device)
    if {"mps", "cpu"} <= chosen.keys():
        raise SetupError(
            "The devices mps and cpu share one memory, so together they hold no more. Choose one."
        )
    return list(chosen.values())


def _cpu_for_gguf(wanted: Sequence[str], checkpoint: Checkpoint) -> Device:
    """It asks no GPU, since that would import torch."""
    for name in wanted:
        if name not in ("auto", "cpu"):
            _check_name(name)
            raise SetupError(f"{name} cannot run {checkpoint.info.manifest.name}: {GGUF_ON_CPU}.")
    if "auto" in wanted and (_may_have_cuda() or _may_have_mps()):
        log.warning("any GPU is left unused, since a GGUF model runs only on the CPU")
    return CPU


def _best(options: EngineOptions) -> list[Device]:
    for find in () if options.path == "native" else (_roomy_cuda, _mps):
        if able := [device for device in find() if _is_able(device, options)]:
            return able
    return [CPU]


def _is_able(device: Device, options: EngineOptions) -> bool:
    if reason := device_declines(replace(options, device=device.name)):
        log.warning("a GPU is left unused", device=device.name, reason=reason)
    return reason is None


def _check_name(name: str) -> None:
    if not re.fullmatch(r"mps|cuda(:\d+)?", name):
        raise SetupError(f"There is no device {name!r}. Choose from auto, cpu, cuda, cuda:N and mps.")


def _named(name: str) -> list[Device]:
    if name == "cpu":
        return [CPU]
    _check_name(name)
    present = [] if name == "mps" else _cuda_names()
    if devices := _mps() if name == "mps" else [_cuda(each) for each in present if name in ("cuda", each)]:
        return devices
    if present:
        raise SetupError(f"This machine has no device {name}. Choose from {', '.join(present)} and cpu.")
    needs = "a Mac with Apple silicon" if name == "mps" else "a GPU, its driver and a build of torch for it"
    raise SetupError(f"This machine has no device {name}, which needs {needs}. Use --device cpu.")


def _cuda_names() -> list[str]:
    if not _may_have_cuda():
        return []
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(count)]


def _cuda(name: str) -> Device:
    """Asking takes memory on the device, so only those that are wanted are asked."""
    import torch

    try:
        return Device(name, _usable(torch.cuda.mem_get_info(int(name.removeprefix("cuda:")))[0]))
    except RuntimeError as error:
        log.warning("a GPU is full or busy, so it gets no blocks", device=name, reason=str(error)[:200])
        return Device(name, 0)


def _roomy_cuda() -> list[Device]:
    return [device for device in map(_cuda, _cuda_names()) if device.free_bytes]


def _has_gpu_driver() -> bool:
    return any(Path(file).exists() for file in DRIVER_FILES)


def _may_have_cuda() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_gpu_driver()


def _may_have_mps() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def _mps() -> list[Device]:
    if not _may_have_mps():
        return []
    import torch

    if not torch.backends.mps.is_available():
        return []
    # The GPU shares the machine's memory with every other program.
    return [Device("mps", _usable(min(torch.mps.recommended_max_memory(), usable_memory().available)))]


def _usable(free_bytes: int) -> int:
    return max(0, free_bytes - max(WORKING_BYTES, int(free_bytes * WORKING_FRACTION)))
