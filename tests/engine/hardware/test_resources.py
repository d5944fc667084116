"""Control groups, as the files that Linux shows for them."""

import os
from types import SimpleNamespace

import psutil
import pytest

from peerd.engine.hardware.resources import usable_cores, usable_memory

GB = 10**9


@pytest.fixture(autouse=True)
def _large_host(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=500 * GB, available=400 * GB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)


@pytest.fixture
def process(tmp_path):
    def inside(version, files, *, path="/pod/app", root="/"):
        controllers = "cpu,cpuacct,memory" if version == 1 else ""
        kind = f"cgroup cgroup rw,{controllers}" if version == 1 else "cgroup2 cgroup2 rw"
        (tmp_path / "cgroup").write_text(f"3:pids:/other\n0:{controllers}:{path}\n")
        (tmp_path / "mountinfo").write_text(
            f"21 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 21 0:26 {root} {tmp_path}/groups rw shared:4 - {kind}\n"
        )
        for name, content in files.items():
            (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "groups" / name).write_text(f"{content}\n")
        return tmp_path

    return inside


def memory_files(version, group, limit, used, cache=0):
    names = ("limit_in_bytes", "usage_in_bytes") if version == 1 else ("max", "current")
    prefix, unlimited = ("total_", 9223372036854771712) if version == 1 else ("", "max")
    return {
        f"{group}/memory.{names[0]}": limit or unlimited,
        f"{group}/memory.{names[1]}": used,
        f"{group}/memory.stat": f"{prefix}active_file {cache // 2}\n{prefix}inactive_file {cache // 2}",
    }


def quota_files(version, group, cores):
    if version == 1:
        quota = int(cores * 50000) if cores else -1
        return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 50000}
    return {f"{group}/cpu.max": f"{int(cores * 50000) if cores else 'max'} 50000"}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("pod", "app", "expected"),
    [
        ((None, GB), (None, GB), (500 * GB, 400 * GB)),
        ((None, GB), (8 * GB, GB), (8 * GB, 7 * GB)),
        ((4 * GB, GB), (None, GB), (4 * GB, 3 * GB)),
        ((10 * GB, 9 * GB), (8 * GB, GB), (8 * GB, GB)),  # a sibling has filled the pod
        ((None, GB), (8 * GB, 8 * GB, 6 * GB), (8 * GB, 6 * GB)),  # mostly page cache
        ((None, GB), (GB, 2 * GB), (GB, 0)),
    ],
)
def test_memory_is_what_the_tightest_enclosing_group_leaves(process, version, pod, app, expected):
    files = memory_files(version, "pod", *pod) | memory_files(version, "pod/app", *app)
    assert usable_memory(process(version, files)) == expected


def test_a_throttling_threshold_counts_as_a_limit(process):
    files = memory_files(2, "pod/app", None, GB) | {"pod/app/memory.high": 3 * GB}
    assert usable_memory(process(2, files)) == (3 * GB, 2 * GB)


@pytest.mark.parametrize(
    ("version", "path", "root"), [(1, "/docker/ab", "/docker/ab"), (2, "/", "/"), (2, "/", "/../..")]
)
def test_a_container_that_sees_only_its_own_group_finds_its_limits(process, version, path, root):
    files = memory_files(version, ".", 2 * GB, GB) | quota_files(version, ".", 3)
    container = process(version, files, path=path, root=root)
    assert (usable_memory(container), usable_cores(container)) == ((2 * GB, GB), 3)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("pod", "app", "expected"), [(None, None, 32), (None, 4, 4), (2.5, 4, 2), (None, 0.2, 1), (100, None, 32)]
)
def test_cores_follow_the_tightest_quota(process, version, pod, app, expected):
    files = quota_files(version, "pod", pod) | quota_files(version, "pod/app", app)
    assert usable_cores(process(version, files)) == expected


def test_cores_follow_the_affinity_below_a_quota(process, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5})
    assert usable_cores(process(2, quota_files(2, "pod", 8))) == 2


def test_a_system_without_control_groups_offers_the_machine(tmp_path):
    assert (usable_memory(tmp_path), usable_cores(tmp_path)) == ((500 * GB, 400 * GB), 32)
