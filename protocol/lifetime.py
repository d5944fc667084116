"""Services that stop in the reverse of their start. Nested nurseries alone are cancelled all at once."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import trio


@contextmanager
def ungrouped() -> Iterator[None]:
    """Lets a lone exception out of nurseries as itself."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__


@asynccontextmanager
async def running(service: Callable[..., Awaitable[None]]) -> AsyncIterator[Any]:
    """Runs `service(task_status=…)` until the block has been left, even if the block is cancelled."""
    scope = trio.CancelScope()

    async def run(task_status: trio.TaskStatus[Any]) -> None:
        with scope:
            await service(task_status=task_status)

    with ungrouped():
        async with trio.open_nursery() as nursery:
            started = await nursery.start(run, name=getattr(service, "__qualname__", None))
            scope.shield = True  # only now, or a cancellation during the start would be ignored
            try:
                yield started
            finally:
                scope.cancel()


async def next_beat(seconds: float) -> None:
    """Sleeps to the clock's next multiple of `seconds`, so that a peer's timers wake it once, together."""
    await trio.sleep_until(next_beat_at(seconds))


def next_beat_at(seconds: float) -> float:
    return (trio.current_time() // seconds + 1) * seconds
