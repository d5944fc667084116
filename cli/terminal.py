"""Output for people: messages, progress bars, and text that cannot steer the terminal."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

import msgspec

from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import Cancelled, ClosedLeg

if TYPE_CHECKING:
    import rich.console
    import rich.progress

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUIET_SECONDS = 0.3  # work that is over sooner shows no bar
_LINE_SECONDS = 10


class Interrupted(Cancelled):
    """Ctrl-C, once all that was running has ended in order."""

    def __init__(self, closed: Sequence[ClosedLeg] = ()) -> None:
        super().__init__("interrupted", closed)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=0) + b"\n")
    sys.stdout.buffer.flush()


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text)


@cache
def console(*, stderr: bool = False) -> "rich.console.Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def note(text: str) -> None:
    console(stderr=True).print(harmless(text), style="dim", soft_wrap=True)


def complain(program: str, message: str) -> None:
    print(f"{program}: {harmless(message)}", file=sys.stderr, flush=True)


class _Bars:
    """One bar at a time, gone when its work is done. Without a terminal, a line now and then."""

    def __init__(self, in_bytes: bool) -> None:
        self._in_bytes = in_bytes
        self._label: str | None = None
        self._due = 0.0
        self._bar: rich.progress.Progress | None = None

    def report(self, label: str, done: int, total: int) -> None:
        terminal = sys.stderr.isatty()
        if label != self._label or done >= total > 0:
            self.clear()
            self._label, self._due = label, time.monotonic() + (_QUIET_SECONDS if terminal else _LINE_SECONDS)
        elif self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)
        elif time.monotonic() >= self._due and terminal:
            self._show(label, done, total)
        elif time.monotonic() >= self._due:
            self._due += _LINE_SECONDS
            print(
                f"{harmless(label)}: {f'{done / total:.0%}' if total else 'waiting'}",
                file=sys.stderr,
                flush=True,
            )

    def _show(self, label: str, done: int, total: int) -> None:
        from rich import progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn() if self._in_bytes else progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(harmless(label), completed=done, total=total or None)
        self._bar.start()

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


@contextmanager
def progress_bars(*, in_bytes: bool = True) -> Iterator[OnProgress]:
    bars = _Bars(in_bytes)
    try:
        yield bars.report
    finally:
        bars.clear()
