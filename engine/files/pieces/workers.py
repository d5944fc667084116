"""Runs slow reads and downloads side by side, under one line of progress."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import TypeVar

from peerd.protocol.engine import OnProgress

T = TypeVar("T")

WORKERS = 4
POLL_SECONDS = 0.1


def side_by_side(
    tasks: Sequence[Callable[[OnProgress], T]], label: str, total: int, progress: OnProgress
) -> list[T]:
    """Reports, on this thread, the sum of what the tasks have done.

    If a task or `progress` raises, the others stop at their next report. They are not waited for, nor by the
    interpreter as it exits, since a blocked socket cannot be stopped.
    """
    results = [Future[T]() for _ in tasks]
    waiting, done, abandoned = deque(range(len(tasks))), [0] * len(tasks), threading.Event()

    def report(index: int, _label: str, count: int, _total: int) -> None:
        if abandoned.is_set():
            raise InterruptedError
        done[index] = count

    def work() -> None:
        while not abandoned.is_set():
            try:
                index = waiting.popleft()
            except IndexError:
                return
            try:
                results[index].set_result(tasks[index](partial(report, index)))
            except BaseException as error:  # or the caller would wait for ever
                results[index].set_exception(error)

    try:
        for _ in range(min(WORKERS, len(tasks))):
            threading.Thread(target=work, name="files", daemon=True).start()
        while True:
            finished, running = wait(results, POLL_SECONDS, FIRST_EXCEPTION)
            for result in finished:
                result.result()
            if running or any(done):
                progress(label, sum(done) if running else total, total)
            if not running:
                return [result.result() for result in results]
    finally:
        abandoned.set()
