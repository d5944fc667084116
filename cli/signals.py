"""Turns Ctrl-C and SIGTERM into a cancellation, so that what is running ends in order."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import trio

_ENDING = (signal.SIGINT, signal.SIGTERM)


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a command even where Ctrl-C would not."""


@contextmanager
def interruptible(*, resumable: bool = False) -> Iterator[trio.CancelScope]:
    """A signal cancels the innermost such block. Repeats are ignored for good, since the command is ending.

    A `resumable` block takes only Ctrl-C, and the command goes on after it.
    """
    scope, loop = trio.CancelScope(), trio.lowlevel.current_trio_token()

    def interrupt(*_: object) -> None:
        loop.run_sync_soon(scope.cancel, idempotent=True)

    numbers = (signal.SIGINT,) if resumable else _ENDING
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        with scope:
            yield scope
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is interrupt:
                signal.signal(number, signal.SIG_IGN if scope.cancel_called and not resumable else handler)


@contextmanager
def blocking_the_loop() -> Iterator[None]:
    """No cancellation reaches a blocking call, so here a signal raises `KeyboardInterrupt`."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    previous = {number: signal.signal(number, interrupt) for number in _ENDING}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
