"""The threads on which an engine runs and schemas are compiled."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import trio

from peerd.actors.world import Compilers
from peerd.protocol import limits

Result = TypeVar("Result")
_Job = tuple[Callable[[], Any], Callable[[], object], list[Any]]  # the call, its wake-up, (value, raised)


class ComputeThread:
    """Hands over faster than `trio.to_thread`, and always to the same thread, whose caches are warm.

    One caller at a time, usually the only one, waits on a pipe. That wakes it a round of the loop sooner.
    """

    def __init__(self, heard: int, told: int) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._heard, self._tell = heard, partial(os.write, told, b"!")
        self._pipe_is_free = True

    async def __call__(self, function: Callable[[], Result], /) -> Result:
        """Waits for the call even if cancelled, so that no cache is freed under the kernel."""
        await trio.lowlevel.checkpoint_if_cancelled()
        ending: list[Any] = []
        if self._pipe_is_free:
            self._pipe_is_free = False
            self._jobs.put((function, self._tell, ending))
            try:
                await trio.lowlevel.wait_readable(self._heard)
            except trio.Cancelled:
                with trio.CancelScope(shield=True):
                    await trio.lowlevel.wait_readable(self._heard)
            os.read(self._heard, 1)
            self._pipe_is_free = True
        else:
            loop, task = trio.lowlevel.current_trio_token(), trio.lowlevel.current_task()
            self._jobs.put((function, partial(loop.run_sync_soon, trio.lowlevel.reschedule, task), ending))
            await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        if ending.pop():
            raise ending.pop()
        result: Result = ending.pop()
        return result

    def work(self) -> None:
        while job := self._jobs.get():
            function, tell, ending = job
            try:
                ending += function(), False
            except BaseException as error:
                ending += error, True
            del job, function  # or they would keep the last turn's caches alive while idle
            tell()

    def stop(self) -> None:
        self._jobs.put(None)


@contextmanager
def open_compute_thread() -> Iterator[ComputeThread]:
    heard, told = os.pipe()
    with open(heard, "rb", 0), open(told, "wb", 0):
        compute = ComputeThread(heard, told)
        thread = threading.Thread(target=compute.work, name="peerd compute", daemon=True)
        thread.start()
        try:
            yield compute
        finally:
            compute.stop()
            thread.join()


def new_compilers() -> Compilers:
    """Small schemas have threads of their own, so that they never wait behind large ones."""
    small, large = (trio.CapacityLimiter(limits.COMPILING_SCHEMAS) for _ in range(2))
    offload = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
    return lambda size: partial(offload, limiter=small if size <= limits.SMALL_SCHEMA_BYTES else large)
