"""Whether the installed build of torch can use a GPU, and which build could."""

import re
from collections.abc import Sequence

import torch

from peerd.engine.hardware.cards import LEAST_NVIDIA_DRIVER, UPDATE_DRIVER, Vendor, nvidia_driver
from peerd.engine.installer import pip_install
from peerd.protocol.doctor.examination import UnusedGpu

# torch's builds for CUDA 13 begin at compute capability 7.5. That for 12.6 covers 5.0 to 9.0.
_RECENT_BUILD, _RECENT_FROM = "cu130", (7, 5)
_OLDER_BUILD, _OLDER_FROM = "cu126", (5, 0)
_USE_GGUF = "serve a GGUF file of the model, which llama.cpp can run there"


def why_unseen(vendor: Vendor) -> UnusedGpu:
    """For a GPU that is present, but that torch does not list."""
    build = f"torch {torch.__version__}"
    if vendor == "Apple":
        fix = "Update macOS, and use a Python built for arm64."
        return UnusedGpu(vendor, f"{build} cannot use Metal on this system", fix)
    if vendor == "Intel":
        return UnusedGpu(vendor, "only GGUF models run on it", f"To use it, {_USE_GGUF}.")
    if vendor == "AMD":
        reason = "ROCm does not find it" if torch.version.hip else f"{build} was built without ROCm"
        return UnusedGpu(vendor, reason, f"Install ROCm and torch's build for it, or {_USE_GGUF}.")
    driver = nvidia_driver()
    if torch.version.cuda is None:
        if driver and driver < LEAST_NVIDIA_DRIVER[13]:
            fix = f"Run `{_install_line(_OLDER_BUILD)}`."
        else:
            fix = f"Run `{_install_line(_RECENT_BUILD)}`; for a GTX 10xx, V100 or older, with {_OLDER_BUILD}."
        return UnusedGpu(vendor, f"{build} was built without CUDA", fix)
    cuda = int(torch.version.cuda.partition(".")[0])
    least, fix = LEAST_NVIDIA_DRIVER.get(cuda, 0), f"Update the driver: {UPDATE_DRIVER}."
    fix += f" Or run `{_install_line(_OLDER_BUILD)}`." if cuda > 12 else ""
    if driver and driver < least:
        return UnusedGpu(vendor, f"its driver, {driver}, is too old, as {build} needs {least} or later", fix)
    return UnusedGpu(vendor, f"CUDA does not start: {_start_failure()}", f"Check `nvidia-smi`. {fix}")


def lacks_code_for(device: str) -> UnusedGpu | None:
    """torch lists such a GPU all the same, and fails at the first kernel."""
    built, build = torch.cuda.get_arch_list(), f"torch {torch.__version__}"
    if not built:
        return None
    if torch.version.hip:
        chip = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        if any(name.partition(":")[0] == chip or "generic" in name for name in built):
            return None
        return UnusedGpu(device, f"{build} has no code for its chip, {chip}", f"To use it, {_USE_GGUF}.")
    capability = torch.cuda.get_device_capability(device)
    if runs_on(built, capability):
        return None
    reason = f"{build} has no code for its compute capability, {capability[0]}.{capability[1]}"
    if capability < _OLDER_FROM:
        return UnusedGpu(device, reason, f"No build of torch has, so {_USE_GGUF}.")
    wanted = _OLDER_BUILD if capability < _RECENT_FROM else _RECENT_BUILD
    if torch.__version__.endswith(wanted):
        return UnusedGpu(device, reason, f"Run `{pip_install('--upgrade torch')}`, or {_USE_GGUF}.")
    return UnusedGpu(device, reason, f"Run `{_install_line(wanted)}`.")


def runs_on(built: Sequence[str], capability: tuple[int, int]) -> bool:
    """Machine code (sm_86) serves later chips of its major version, and PTX (compute_86) all later ones.

    A last letter narrows either: `a` to that very chip, and `f` to its major version.
    """
    for kind, major, minor, letter in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(built)):
        code = int(major), int(minor)
        portable = kind == "compute" and not letter
        if code == capability or (
            code < capability and letter != "a" and (portable or code[0] == capability[0])
        ):
            return True
    return False


def _start_failure() -> str:
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return re.split(r"\. |\n", str(error))[0][:200]
    return "it lists no device"


def _install_line(build: str) -> str:
    """With the build in the version, or pip would be content with the one that is there."""
    release = torch.__version__.partition("+")[0]
    return pip_install(f"torch=={release}+{build} --index-url https://download.pytorch.org/whl/{build}")
