"""Turns Ctrl-C and SIGTERM into a cancellation, so that what is running ends in order."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import trio

_ENDING = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command even where Ctrl-C would not."""


def _drop_late_signals(unraisable: Any) -> None:
    """Python complains of a signal that arrived just as it came to be ignored."""
    if "ignored due to race condition" not in str(unraisable.exc_value):
        sys.__unraisablehook__(unraisable)


@contextmanager
def at_first_signal(
    numbers: Sequence[signal.Signals], act: Callable[[int], None], *, for_good: bool
) -> Iterator[None]:
    """Calls `act` once. The system then drops repeats, which would enter a handler faster than it returns.

    They are dropped until the block ends, or `for_good`.
    """
    heard = False

    def handle(number: int, _: object) -> None:
        nonlocal heard
        if not heard:
            heard, sys.unraisablehook = True, _drop_late_signals
            for each in numbers:
                signal.signal(each, signal.SIG_IGN)
            act(number)

    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is handle or (heard and not for_good):
                signal.signal(number, handler)


def soon(function: Callable[[], object]) -> Callable[[int], None]:
    """A signal may come in the middle of the loop's own work, so `function` waits for its turn."""
    loop = trio.lowlevel.current_trio_token()
    return lambda _: loop.run_sync_soon(function)


@contextmanager
def interruptible(*, resumable: bool = False) -> Iterator[trio.CancelScope]:
    """A signal cancels the innermost such block. Repeats are ignored for good, since the command is ending.

    A `resumable` block takes only Ctrl-C, and the command goes on after it.
    """
    scope = trio.CancelScope()
    numbers = (signal.SIGINT,) if resumable else _ENDING
    with at_first_signal(numbers, soon(scope.cancel), for_good=not resumable), scope:
        yield scope


@contextmanager
def blocking_the_loop() -> Iterator[None]:
    """No cancellation reaches a blocking call, so here a signal raises `KeyboardInterrupt`."""

    def interrupt(number: int) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    with at_first_signal(_ENDING, interrupt, for_good=False):
        yield
