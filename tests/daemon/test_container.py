"""A peer's defaults inside a container."""

import os

import psutil

from peerd.daemon.preparing import Loader
from peerd.daemon.settings.peer_settings import Settings
from peerd.engine.hardware import resources


def test_memory_and_threads_follow_the_containers_limits(tmp_path, monkeypatch):
    files = {"memory.max": 10**8, "memory.current": 0, "memory.stat": "", "cpu.max": "300000 100000"}
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "_groups", lambda *_: [tmp_path])
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    loader = Loader(Settings(model="any"), progress=None, log=None, members=None)
    assert (loader.memory, loader.threads) == (8 * 10**7, 3)
