"""Chooses the devices that a peer uses, and says why it leaves any GPU unused.

GGUF models reach a GPU through llama.cpp. Others do through torch, which is imported only if there is one.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from peerd.engine import llamacpp
from peerd.engine.choice import EngineOptions, device_declines, llamacpp_declines, wanted_path, whole_only
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.gguf.storage import is_gguf
from peerd.engine.hardware import cards
from peerd.engine.hardware.resources import usable_memory
from peerd.engine.llamacpp.installation import BACK_ENDS, BackEnd, install_line_for
from peerd.protocol.doctor.examination import UnusedGpu
from peerd.protocol.errors import SetupError

# Left out of the plan, for activations, the libraries' workspaces and the allocator's waste.
WORKING_BYTES = 1 << 30
WORKING_FRACTION = 0.08

_BACKEND_FOR_VENDOR: dict[cards.Vendor, BackEnd] = {"NVIDIA": "cuda", "Apple": "metal"}


@dataclass(frozen=True)
class Device:
    name: str  # "cpu", "cuda:N", "mps" or "vulkan:N"
    free_bytes: int | None  # what weights and cache may take; None for the CPU
    shares_ram: bool = False
    bytes_per_second: float | None = None  # None if it is yet to be measured
    spills: bool = False  # its span may go on into RAM


CPU = Device("cpu", None, shares_ram=True)


def choose_devices(wanted: Sequence[str], checkpoint: Checkpoint, options: EngineOptions) -> list[Device]:
    """Each device once, in the order asked for. "cuda" and "vulkan" stand for every such device."""
    chosen: dict[str, Device] = {}
    for name in wanted or ["auto"]:
        for device in _best(checkpoint, options) if name == "auto" else _named(name, checkpoint, options):
            chosen.setdefault(device.name, device)
    devices = list(chosen.values())
    if len(in_ram := [device.name for device in devices if device.shares_ram]) > 1:
        raise SetupError(
            f"The devices {' and '.join(in_ram)} share one memory, so together they hold no more. Choose one."
        )
    if not is_gguf(checkpoint.config):
        return devices
    if devices[1:] and (reason := whole_only(checkpoint, replace(options, device=_roomiest(devices).name))):
        raise SetupError(f"{checkpoint.info.manifest.name} runs only whole: {reason}. Name one --device.")
    return devices if in_ram else [*devices[:-1], replace(devices[-1], spills=True)]


def unused_gpus(
    wanted: Sequence[str], chosen: Sequence[Device], checkpoint: Checkpoint, options: EngineOptions
) -> list[UnusedGpu]:
    """None counts if the owner named the devices, or an engine that runs only on the CPU."""
    if (wanted and "auto" not in wanted) or options.path == "native":
        return []
    gguf = is_gguf(checkpoint.config)
    names = [device.name for device in _of_llamacpp()] if gguf else _torch_names()
    if not names:
        return [cards.driver_fault(vendor) or _why_unseen(vendor, gguf) for vendor in cards.vendors()]
    idle = [name for name in names if all(device.name != name for device in chosen)]
    return [unused for name in idle if (unused := _why_idle(name, checkpoint, options))]


def check_engine_for(device: str, checkpoint: Checkpoint) -> None:
    if not is_gguf(checkpoint.config) and not re.fullmatch(r"cpu|mps|cuda(:\d+)?", device):
        raise SetupError(
            f"There is no device {device!r} for {checkpoint.info.manifest.name}. Choose from auto, cpu, "
            "cuda, cuda:N and mps; Vulkan and llama.cpp's other back ends take only GGUF models."
        )


def _best(checkpoint: Checkpoint, options: EngineOptions) -> list[Device]:
    if options.path == "native":
        return [CPU]
    if is_gguf(checkpoint.config):
        gpus = [gpu for gpu in _of_llamacpp() if not _unfit(gpu.name, checkpoint, options)]
    else:
        gpus = [_of_torch(name) for name in _torch_names() if not _unfit(name, checkpoint, options)]
    gpus = [gpu for gpu in gpus if gpu.free_bytes]
    # A card reaches the RAM by spilling, so an integrated GPU would add no memory.
    gpus = [gpu for gpu in gpus if not gpu.shares_ram] or gpus[:1]
    if gpus[1:] and whole_only(checkpoint, replace(options, device=gpus[0].name)):
        return [_roomiest(gpus)]
    return gpus or [CPU]


def _roomiest(devices: Sequence[Device]) -> Device:
    return max(devices, key=lambda device: device.free_bytes or 0)


def _named(name: str, checkpoint: Checkpoint, options: EngineOptions) -> list[Device]:
    if name == "cpu":
        return [CPU]
    check_engine_for(name, checkpoint)
    gguf = is_gguf(checkpoint.config)
    if gguf:  # Options that rule out every GPU come before any advice to install.
        wanted_path(checkpoint, replace(options, device=name))
    present = [gpu.name for gpu in _of_llamacpp()] if gguf else _torch_names()
    if not (names := [each for each in present if name in (each, each.partition(":")[0])]):
        raise SetupError(_absence(name, present, gguf))
    for each in names:
        if unfit := _unfit(each, checkpoint, options):
            raise SetupError(
                f"{each} cannot run {checkpoint.info.manifest.name}: {unfit.reason}. {unfit.fix}"
            )
    return [gpu for gpu in _of_llamacpp() if gpu.name in names] if gguf else list(map(_of_torch, names))


def _absence(name: str, present: Sequence[str], gguf: bool) -> str:
    kind = name.partition(":")[0]
    if present:
        absent = f"{'llama.cpp finds' if gguf else 'This machine has'} no device {name}."
        choice = f"{absent} Choose from {', '.join(present)} and cpu"
        if gguf and kind in BACK_ENDS and not any(each.startswith(kind) for each in present):
            return f"{choice}, or install the build for it: `{install_line_for(name)}`."
        return f"{choice}."
    vendor = next((each for each in cards.vendors() if (each == "Apple") == (name == "mps")), None)
    fault = cards.driver_fault(vendor) if vendor and kind == "cuda" else None
    if gguf:
        fault = fault or _why_llamacpp_lacks(name, BACK_ENDS.get(kind, "vulkan"))
    elif vendor:
        fault = fault or _why_unseen(vendor, gguf)
    if fault:
        return f"The device {name} cannot be used: {fault.reason}. {fault.fix} Or use --device cpu."
    needs = "a Mac with Apple silicon" if name == "mps" else "a GPU, its driver and a build of torch for it"
    return f"This machine has no device {name}, which needs {needs}. Use --device cpu."


def _unfit(name: str, checkpoint: Checkpoint, options: EngineOptions) -> UnusedGpu | None:
    """Why a GPU that its library lists cannot run this model with these options."""
    if is_gguf(checkpoint.config):
        objection = llamacpp_declines(options)
        refusal = objection and f"it needs llama.cpp, but {objection}"
        if not refusal and options.path == "auto":
            on_cpu, on_gpu = (replace(options, device=each) for each in ("cpu", name))
            if (reason := whole_only(checkpoint, on_gpu)) and not whole_only(checkpoint, on_cpu):
                fix = "To try it whole on the GPU, add `--engine llamacpp`."
                return UnusedGpu(name, f"only the native kernel can split this model: {reason}", fix)
    else:
        from peerd.engine.hardware.torch_builds import lacks_code_for

        if name != "mps" and (fault := lacks_code_for(name)):
            return fault
        refusal = device_declines(replace(options, device=name))
    if refusal is None:
        return None
    reason, _, fix = refusal.partition(". ")
    return UnusedGpu(name, reason, f"{fix}.")


def _why_idle(name: str, checkpoint: Checkpoint, options: EngineOptions) -> UnusedGpu | None:
    if unfit := _unfit(name, checkpoint, options):
        return unfit
    gpu = {gpu.name: gpu for gpu in _of_llamacpp()}[name] if is_gguf(checkpoint.config) else _of_torch(name)
    if not gpu.free_bytes:
        return UnusedGpu(name, "it is full or busy", "Close the programs that use its memory.")
    if not gpu.shares_ram and (reason := whole_only(checkpoint, replace(options, device=name))):
        fix = f"To use it, start a second peer with `--device {name}` and another --state-dir."
        return UnusedGpu(name, f"the model runs only whole, on one device: {reason}", fix)
    return None


def _why_unseen(vendor: cards.Vendor, gguf: bool) -> UnusedGpu:
    if gguf:
        return _why_llamacpp_lacks(vendor, _BACKEND_FOR_VENDOR.get(vendor, "vulkan"))
    from peerd.engine.hardware.torch_builds import why_unseen

    return why_unseen(vendor)


def _why_llamacpp_lacks(name: str, backend: BackEnd) -> UnusedGpu:
    fix = f"Run `{llamacpp.install_line(backend)}`."
    if reason := llamacpp.unavailable():
        return UnusedGpu(name, reason, fix)
    reason = "the installed llama.cpp was built without a GPU back end, or with one that finds no driver"
    return UnusedGpu(name, reason, f"Check that the GPU's driver is installed. If it is: {fix}")


def _of_llamacpp() -> list[Device]:
    return [_gpu(gpu.name, gpu.free_bytes, gpu.shares_ram, gpu.bytes_per_second) for gpu in llamacpp.gpus()]


def _torch_names() -> list[str]:
    if not (cards.is_apple_silicon() or cards.may_have_cuda()):
        return []
    import torch

    if cards.is_apple_silicon():
        return ["mps"] if torch.backends.mps.is_available() else []
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(count)]


def _of_torch(name: str) -> Device:
    """Asking takes memory on the device, so only those that are wanted are asked."""
    import torch

    if name == "mps":
        return _gpu(name, torch.mps.recommended_max_memory(), shares_ram=True)
    try:
        return _gpu(name, torch.cuda.mem_get_info(int(name.removeprefix("cuda:")))[0])
    except RuntimeError:  # it is full or busy
        return Device(name, 0)


def _gpu(name: str, free: int, shares_ram: bool = False, bytes_per_second: float | None = None) -> Device:
    if shares_ram:  # with every other program
        free = min(free, usable_memory().available)
    usable = max(0, free - max(WORKING_BYTES, int(free * WORKING_FRACTION)))
    return Device(name, usable, shares_ram, bytes_per_second)
