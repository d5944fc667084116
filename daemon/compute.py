"""The threads on which an engine runs and schemas are compiled."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import outcome
import trio

from peerd.actors.world import Compilers
from peerd.protocol import limits

Result = TypeVar("Result")


class ComputeThread:
    """Hands over faster than `trio.to_thread`, and always to the same thread, whose caches are warm."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], trio.lowlevel.Task] | None] = (
            queue.SimpleQueue()
        )

    async def __call__(self, function: Callable[[], Result], /) -> Result:
        """Waits for the call even if cancelled, so that no cache is freed under the kernel."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._jobs.put((function, trio.lowlevel.current_task()))
        result: Result = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        return result

    def work(self, loop: trio.lowlevel.TrioToken) -> None:
        while job := self._jobs.get():
            loop.run_sync_soon(trio.lowlevel.reschedule, job[1], outcome.capture(job[0]))
            del job  # or it would keep the last turn's caches alive while idle

    def stop(self) -> None:
        self._jobs.put(None)


@contextmanager
def open_compute_thread() -> Iterator[ComputeThread]:
    compute = ComputeThread()
    token = trio.lowlevel.current_trio_token()
    thread = threading.Thread(target=compute.work, args=[token], name="peerd compute", daemon=True)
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
