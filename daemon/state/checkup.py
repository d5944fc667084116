"""What `swarmctl doctor` reads on this machine. It changes nothing, and needs no running peer."""

import time
import warnings
from pathlib import Path

import psutil

from peerd.daemon.state.folder import Membership, StateFolder
from peerd.protocol.doctor.findings import Machine
from peerd.protocol.engine import OnProgress
from peerd.protocol.model import Manifest

_SWAP_SAMPLE_SECONDS = 0.2


def _swapped_in() -> int:
    with warnings.catch_warnings(action="ignore"):  # where the system does not say, psutil warns and gives 0
        return psutil.swap_memory().sin


def look_at_machine() -> Machine:
    from peerd.engine.hardware.resources import usable_memory
    from peerd.engine.native.extension import unavailable

    before = _swapped_in()
    time.sleep(_SWAP_SAMPLE_SECONDS)
    # macOS counts every page read from a file here.
    swapping = 0 if psutil.MACOS else (_swapped_in() - before) / _SWAP_SAMPLE_SECONDS
    memory = usable_memory()
    return Machine(memory.total, memory.available, swapping, unavailable)


def remembered_swarm(folder: Path) -> Membership | None:
    try:
        return StateFolder(folder).state.swarm
    except OSError:  # another user's, which asking its peer reports
        return None


def manifest_of(model: str, progress: OnProgress) -> Manifest:
    from peerd.engine.files.checkpoint import open_checkpoint

    return open_checkpoint(model, progress=progress).info.manifest
