"""Measures how fast a device reads its memory, which is what limits a stream: a token reads every weight."""

import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from peerd.engine.files.memo import recall, remember

_PROBE_BYTES = 128 << 20  # beyond most processors' caches
_PASSES = 3
# A start may find the machine busy, so the best of the first few stands.
_STARTS = 3


def bytes_per_second(device: str, threads: int) -> float:
    key = f"bandwidth {socket.gethostname()} {device} {threads}"
    measured = recall(key, list[float]) or []
    if len(measured) < _STARTS:
        measured.append(_in_ram(threads) if device == "cpu" else on_device(device))
        remember(key, measured)
    return max(measured)


def _in_ram(threads: int) -> float:
    with ThreadPoolExecutor(threads) as pool:
        shares = list(pool.map(lambda _: np.ones(_PROBE_BYTES // threads, np.uint8), range(threads)))
        return _best_rate(lambda: list(pool.map(np.max, shares)))


def on_device(device: str) -> float:
    import torch

    values = torch.ones(_PROBE_BYTES // 4, device=device)
    return _best_rate(lambda: values.sum().item())


def _best_rate(read: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        read()
        return _PROBE_BYTES / (time.perf_counter() - started)

    return max(once() for _ in range(_PASSES))
