"""Which makers' GPUs this machine has, from files alone, whether or not any library can use them."""

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from peerd.protocol.doctor.examination import UnusedGpu

Vendor = Literal["NVIDIA", "AMD", "Intel", "Apple"]

ROOT = Path("/")

_NVIDIA_DRIVER_FILES = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
_PCI_VENDORS: dict[str, Vendor] = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"
_AMD_INTEGRATED_BYTES = 2 << 30  # the most RAM that firmware usually sets aside for one

LEAST_NVIDIA_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
UPDATE_DRIVER = "on Ubuntu, `sudo ubuntu-drivers install`, then reboot"


def vendors() -> list[Vendor]:
    """Integrated GPUs other than Apple's seldom beat their processor, so they do not count."""
    if is_apple_silicon():
        return ["Apple"]
    found: list[Vendor] = ["NVIDIA"] if _has_nvidia_driver() else []
    for device in sorted(ROOT.glob("sys/class/drm/card*/device")):
        with suppress(OSError, ValueError):  # a connector, or no PCI device
            vendor = _PCI_VENDORS.get((device / "vendor").read_text().strip())
            if vendor and _is_discrete(vendor, device):
                found.append(vendor)
    return [vendor for vendor in dict.fromkeys(found) if vendor != "NVIDIA" or not _is_cuda_hidden()]


def is_apple_silicon() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def may_have_cuda() -> bool:
    """ROCm passes for CUDA."""
    others = ("dev/dxg", "dev/kfd")  # WSL2's and AMD's
    return not _is_cuda_hidden() and (_has_nvidia_driver() or any((ROOT / file).exists() for file in others))


def nvidia_driver() -> int | None:
    """Its major version, which WSL2 does not show."""
    with suppress(OSError):
        if version := re.search(r" (\d{3,})\.\d", (ROOT / "proc/driver/nvidia/version").read_text()):
            return int(version[1])
    return None


def driver_fault(vendor: Vendor) -> UnusedGpu | None:
    """What would keep any build of any library from this maker's GPUs."""
    if vendor != "NVIDIA":
        return None
    if not _has_nvidia_driver():
        fix = f"Install it: {UPDATE_DRIVER}. Start a container with `--gpus all`."
        return UnusedGpu(vendor, "NVIDIA's driver is not loaded", fix)
    least = min(LEAST_NVIDIA_DRIVER.values())
    if (version := nvidia_driver()) and version < least:
        reason = f"its driver, {version}, is too old, as CUDA needs {least} or later"
        return UnusedGpu(vendor, reason, f"Update the driver: {UPDATE_DRIVER}.")
    return None


def _has_nvidia_driver() -> bool:
    return any((ROOT / file).exists() for file in _NVIDIA_DRIVER_FILES)


def _is_cuda_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _is_discrete(vendor: Vendor, device: Path) -> bool:
    if vendor == "AMD":
        return int((device / "mem_info_vram_total").read_text()) > _AMD_INTEGRATED_BYTES
    return vendor != "Intel" or device.resolve().name != _INTEL_INTEGRATED_SLOT
