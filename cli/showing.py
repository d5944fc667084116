"""Runs one request and shows it, as text for people or as events for programs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Protocol

from peerd.cli.signals import interruptible
from peerd.cli.terminal import Interrupted, harmless, note, progress_bars
from peerd.client import Done, Progress, PromptScores, Route, Stream, Token, Waiting
from peerd.protocol.engine import OnProgress
from peerd.protocol.requests.chat import Content, Part, Reasoning

Shown = Waiting | Route | Progress | PromptScores | Token
Show = Callable[[Shown], None]


class Request(Protocol):
    """`generate`, with all else filled in."""

    def __call__(self, *, on_waiting: Show) -> AbstractAsyncContextManager[Stream]: ...


async def answer(
    request: Request, show: Show, *, resumable: bool = False, on_part: Callable[[Part], None] = lambda _: None
) -> Done:
    entered = None
    with interruptible(resumable=resumable):
        async with request(on_waiting=show) as stream:
            entered = stream
            async for event in stream.events():
                show(event)
                for part in stream.take_parts():
                    on_part(part)
            return stream.result
    raise Interrupted(entered.error.closed if entered and entered.error else ())


class TextDisplay:
    """The answer goes to stdout, and all else to stderr."""

    def __init__(self, report: OnProgress) -> None:
        self._report = report
        self._mid_line = False
        self._reasoning = False

    def __call__(self, event: Shown | Part) -> None:
        match event:
            case Waiting(reason):
                if sys.stdout.isatty():
                    self.end_line()
                note(f"Waiting: {reason}")
            case Progress(done, total):
                self._report("reading the prompt", done, total)
            case Reasoning(text):
                print(
                    "" if self._reasoning else "Thinking: ", harmless(text), sep="", end="", file=sys.stderr
                )
                sys.stderr.flush()
                self._reasoning = True
            case Token(text=text) | Content(text):
                self._end_reasoning()
                print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)
                self._mid_line = not text.endswith("\n") if text else self._mid_line

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning = False
            print("\n", file=sys.stderr, flush=True)

    def end_line(self) -> None:
        self._end_reasoning()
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
