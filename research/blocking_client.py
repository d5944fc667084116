"""The async client, for synchronous callers on any thread."""

import atexit
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Any, TypeVar

import anyio
from anyio.from_thread import start_blocking_portal

from peerd.client import Busy, Cancelled, InvalidRequest, connect
from peerd.protocol.lifetime import ungrouped
from peerd.protocol.model import AdapterId
from peerd.protocol.routes.adapter_names import adapter_named

Result = TypeVar("Result")
Job = Callable[[], Awaitable[Result]]


class BlockingClient:
    def __init__(self, invite: str | Sequence[str], timeout: float | None) -> None:
        self.timeout = timeout
        self.adapter: AdapterId | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._tasks: dict[Future[Any], anyio.CancelScope] = {}
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal("trio", name="peerd research"))
            self.swarm = stack.enter_context(self._portal.wrap_async_context_manager(connect(invite)))
            self._stack = stack.pop_all()
        atexit.register(self.close)

    def keep_to_adapter(self, name: str) -> None:
        """Every later call runs with the files that have this name now."""
        served = self.run(self.swarm.status).adapters
        self.adapter = adapter_named(name, {AdapterId(a.name, a.digest): a.peers[0] for a in served})

    def run(self, job: Job[Result]) -> Result:
        """If the wait is interrupted, as by Ctrl-C, the job is cancelled and has ended before this raises."""
        task = self._start(job)
        try:
            return task.result()
        finally:
            self._stop([task])

    def hold(self, manager: AbstractAsyncContextManager[Result]) -> tuple[Result, Callable[[], None]]:
        """Enters `manager`. The function returned leaves it, and so does `close`."""
        entered: Future[Result] = Future()

        async def stay() -> None:
            async with manager as value:
                entered.set_result(value)
                await anyio.sleep_forever()

        task = self._start(stay)
        either: list[Future[Any]] = [entered, task]
        wait(either, return_when="FIRST_COMPLETED")
        if not entered.done():
            task.result()
        return entered.result(), lambda: self._stop([task])

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            tasks = list(self._tasks)
        atexit.unregister(self.close)
        with self._stack:
            self._stop(tasks)

    def _start(self, job: Job[Result]) -> Future[Result]:
        async def run(scope: anyio.CancelScope) -> Result:
            with scope, ungrouped():
                return await job()
            raise Cancelled("the model was closed during this call")

        with self._lock:
            if self._closed:
                raise InvalidRequest("this model has been closed; open another with swarm_model()")
            scope = self._portal.call(anyio.CancelScope)
            task = self._portal.start_task_soon(run, scope)
            self._tasks = {each: own for each, own in self._tasks.items() if not each.done()} | {task: scope}
        return task

    def _stop(self, tasks: Sequence[Future[Any]]) -> None:
        with self._lock:
            for task in tasks:
                if not task.done():
                    self._portal.call(self._tasks[task].cancel)
        wait(tasks)


async def together(jobs: Sequence[Job[Result]]) -> list[Result]:
    """The first error cancels the other jobs, and is raised once they have ended."""
    results: dict[int, Result] = {}
    errors: list[Exception] = []

    async def run(index: int) -> None:
        try:
            results[index] = await jobs[index]()
        except Exception as error:
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for index in range(len(jobs)):
            group.start_soon(run, index)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(jobs))]


async def pipelined(jobs: Sequence[Job[Result]], in_flight: int) -> list[Result]:
    """Like `together`, a few at a time. If the swarm is busy, perhaps with these jobs, one at a time."""
    results: dict[int, Result] = {}

    async def drain(workers: int) -> None:
        waiting = iter([index for index in range(len(jobs)) if index not in results])

        async def work() -> None:
            for index in waiting:
                results[index] = await jobs[index]()

        await together([work] * workers)

    try:
        await drain(in_flight)
    except Busy:
        if len(jobs) == 1:
            raise
        await drain(1)
    return [results[index] for index in range(len(jobs))]
