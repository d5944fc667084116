"""The memory and processors that this process may use: the machine's, within its control groups' limits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_THIS_PROCESS = Path("/proc/self")

# Each limit, the usage that counts against it, and the prefix of the subtree's figures in `memory.stat`.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # beyond it, a process is slowed to a crawl
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


class Memory(NamedTuple):
    total: int
    available: int


def usable_memory(process: Path = _THIS_PROCESS) -> Memory:
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available)]
    for group in _groups(process, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                limit = int((group / limit_file).read_text())
                used = int((group / usage_file).read_text()) - _page_cache(group, prefix)
                bounds.append(Memory(limit, max(0, limit - used)))
    return Memory(min(bound.total for bound in bounds), min(bound.available for bound in bounds))


def usable_cores(process: Path = _THIS_PROCESS) -> int:
    """A quota is rounded down, since one throttled thread holds up all the others."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    bounds = [allowed, psutil.cpu_count(logical=False) or allowed]
    for group in _groups(process, "cpu"):
        for files in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    bounds.append(max(1, quota // period))
    return min(bounds)


def _page_cache(group: Path, prefix: str) -> int:
    """It counts as used, but is given back on demand. After a download it fills the group."""
    try:
        figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # some sandboxes show only the limit and the usage
        return 0
    return sum(int(figures.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group and of all that it can see above, since each one's limit binds."""
    try:
        memberships = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split(" ") for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines()]
    except OSError:  # not Linux
        return
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    for _, _, _, root, folder, *_, kind, _, options in mounts:
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            path = paths.get("" if kind == "cgroup2" else controller, Path(root))
            below = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (Path(folder, part) for part in (below, *below.parents))
