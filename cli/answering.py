"""Runs one request and shows it, as text for people or as events for programs."""

import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

import trio

from peerd.cli.terminal import Interrupted, harmless, progress_bars
from peerd.client import Done, Progress, Route, Stream, Token
from peerd.protocol.engine import Progress as Report
from peerd.protocol.lifetime import running

Show = Callable[[Route | Progress | Token], None]


@asynccontextmanager
async def interruptible() -> AsyncIterator[trio.CancelScope]:
    """Ctrl-C or SIGTERM cancels the block, and a repeat does not disturb its clean-up."""
    scope = trio.CancelScope()

    async def watch(task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            async for _ in signals:
                scope.cancel()

    async with running(watch):
        with scope:
            yield scope


async def answer(request: AbstractAsyncContextManager[Stream], show: Show) -> Done:
    entered = None
    async with interruptible(), request as stream:
        entered = stream
        async for event in stream.events():
            show(event)
        return stream.result
    raise Interrupted(entered.error.closed if entered and entered.error else ())


class TextDisplay:
    """The answer goes to stdout, and all else to stderr."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._mid_line = False

    def __call__(self, event: Route | Progress | Token) -> None:
        match event:
            case Progress(done, total):
                self._report("reading the prompt", done, total)
            case Token(text=text):
                print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)
                self._mid_line = not text.endswith("\n") if text else self._mid_line

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(flush=True)


@contextmanager
def text_display() -> Iterator[TextDisplay]:
    with progress_bars(in_bytes=False) as report:
        display = TextDisplay(report)
        try:
            yield display
        finally:
            display.end_line()
