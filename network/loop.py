"""A trio loop on a thread of its own, for callers under asyncio or trio.

py-libp2p runs only on trio. The thread also keeps heartbeats going while the caller's loop is blocked,
and keeps our nurseries, with their exception groups, out of the caller's task.
"""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
import sniffio
import trio

from peerd.protocol.errors import Cancelled
from peerd.protocol.lifetime import ungrouped

Result = TypeVar("Result")


def threadsafe(callback: Callable[[], object]) -> Callable[[], None]:
    """Wraps `callback` so that any thread can have the current loop run it, without waiting."""
    schedule: Callable[[Callable[[], object]], object]
    if sniffio.current_async_library() == "trio":
        schedule = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        schedule = asyncio.get_running_loop().call_soon_threadsafe

    def call() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended, so nobody waits
            schedule(callback)

    return call


async def wait_for(future: Future[Any]) -> None:
    if not future.done():
        done = anyio.Event()
        wake = threadsafe(done.set)
        future.add_done_callback(lambda _: wake())
        await done.wait()


async def wait_through_cancellation(future: Future[Any]) -> None:
    """For clean-up that bounds itself. anyio's shield alone does not hold against `asyncio.Task.cancel`."""
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await wait_for(future)
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled


class Loop:
    """Made by `open_loop`."""

    def __init__(self, token: trio.lowlevel.TrioToken, nursery: trio.Nursery) -> None:
        self._token = token
        self._nursery = nursery
        self._closed = False

    def soon(self, function: Callable[[], object]) -> None:
        """Runs `function` on the loop, after all that was handed over before it."""
        if not self._closed:
            self._token.run_sync_soon(function)

    def spawn(self, function: Callable[[], Awaitable[Result]]) -> tuple[Future[Result], Callable[[], None]]:
        """Starts a task. Returns its future and a way to cancel it."""
        if self._closed:
            raise Cancelled("the `async with` block that owned this connection has been left")
        future: Future[Result] = Future()
        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope, ungrouped():
                    future.set_result(await function())
            except Exception as error:
                future.set_exception(error)
            finally:
                if not future.done():
                    future.set_exception(Cancelled("the connection was closed"))

        self.soon(lambda: self._nursery.start_soon(run))
        return future, lambda: self.soon(scope.cancel)

    async def call(self, function: Callable[[], Awaitable[Result]]) -> Result:
        """If the caller is cancelled, so is the task, and the caller waits for it to end."""
        future, cancel = self.spawn(function)
        try:
            await wait_for(future)
        except BaseException:
            cancel()
            await wait_through_cancellation(future)
            raise
        return future.result()

    @asynccontextmanager
    async def running(
        self, service: Callable[[Callable[[Result], None]], Awaitable[None]]
    ) -> AsyncIterator[Result]:
        """Runs `service(ready)` while the caller's block lasts, and gives what it passes to `ready`."""
        ready: Future[Result] = Future()
        ended, stop = self.spawn(lambda: service(ready.set_result))
        ended.add_done_callback(lambda _: ready.cancel())
        try:
            await wait_for(ready)
            if ready.cancelled():
                raise ended.exception() or Cancelled("it was stopped before it was ready")
            yield ready.result()
        finally:
            stop()
            await wait_through_cancellation(ended)
        if not isinstance(ended.exception(), Cancelled):
            ended.result()

    def close(self) -> None:
        self.soon(self._nursery.cancel_scope.cancel)
        self._closed = True


@asynccontextmanager
async def open_loop() -> AsyncIterator[Loop]:
    started: Future[Loop] = Future()
    stopped: Future[None] = Future()

    async def main() -> None:
        async with trio.open_nursery() as nursery:
            started.set_result(Loop(trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()

    def run() -> None:
        try:
            trio.run(main)
        except Exception as error:
            if not started.done():
                started.set_exception(error)
            raise
        finally:
            stopped.set_result(None)

    threading.Thread(target=run, name="peerd loop", daemon=True).start()
    loop = started.result()  # a millisecond, and not cancellable, so the thread always has an owner
    try:
        yield loop
    finally:
        loop.close()
        await wait_through_cancellation(stopped)
