"""`peerd`, but it notes the clocks round each call of the kernel, in the file that `KERNEL_CALLS` names."""

import mmap
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from peerd.cli.peerd import main
from peerd.engine.native.extension import kernel

_ROW = struct.Struct("5d")
_MOST_CALLS = 2**17


class KernelCall(NamedTuple):
    began: float  # on the clock that all processes share
    ended: float
    loop_seconds: float  # of processor, so far
    compute_seconds: float  # likewise, but only outside the kernel
    head: float  # 1 if it made logits


def read_calls(path: Path) -> list[KernelCall]:
    return [KernelCall(*row) for row in _ROW.iter_unpack(path.read_bytes()) if row[0]]


def _time_kernel(rows: mmap.mmap, offsets: Iterator[int]) -> None:
    loop_clock = time.pthread_getcpuclockid(threading.get_ident())
    inside = 0.0

    def timed(function: Callable[..., None], head: bool) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            nonlocal inside
            began, spent, loop = time.monotonic(), time.thread_time(), time.clock_gettime(loop_clock)
            function(*arguments)
            outside = spent - inside
            inside += time.thread_time() - spent
            _ROW.pack_into(rows, next(offsets), began, time.monotonic(), loop, outside, head)

        return call

    vars(kernel).update(forward=timed(kernel.forward, False), logits=timed(kernel.logits, True))


if __name__ == "__main__":
    with open(os.environ["KERNEL_CALLS"], "w+b") as file:
        file.truncate(size := _MOST_CALLS * _ROW.size)
        _time_kernel(mmap.mmap(file.fileno(), size), iter(range(0, size, _ROW.size)))
    sys.argv[0] = "peerd"
    main()
