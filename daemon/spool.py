"""Output that never makes its writer wait, whatever its reader does."""

import io
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TextIO

BACKLOG_CHARACTERS = 2**20
PATIENCE_SECONDS = 1.0


class Spool(io.TextIOBase):
    """A thread passes whole lines on to `stream`. Those that it cannot are dropped, and later counted."""

    encoding = "utf-8"

    def __init__(self, stream: TextIO, notice: Callable[[int], str]) -> None:
        """`notice` words the line that says how many were dropped."""
        self.encoding = stream.encoding or self.encoding
        self._stream = stream
        self._notice = notice
        self._changed = threading.Condition()
        self._unfinished = ""
        self._backlog: deque[str] = deque()  # its first is being written
        self._characters = 0
        self._dropped = 0
        threading.Thread(target=self._pass_on, name="peerd output", daemon=True).start()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        with self._changed:
            self._unfinished += text
            if "\n" in text:
                self.flush()
        return len(text)

    def flush(self) -> None:
        with self._changed:
            text, self._unfinished = self._unfinished, ""
            if self._characters + len(text) > BACKLOG_CHARACTERS:
                self._dropped += text.count("\n")
            elif text:
                self._backlog.append(text)
                self._characters += len(text)
                self._changed.notify_all()

    def wait_written(self) -> None:
        """Gives up on a reader that is not keeping up."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, PATIENCE_SECONDS)

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._changed:
                self._changed.notify_all()
            self.wait_written()

    def _pass_on(self) -> None:
        while text := self._next():
            written = self._emit(text)
            with self._changed:
                self._dropped += 0 if written else text.count("\n")
                owed = self._dropped if written and len(self._backlog) == 1 else 0
            told = owed if owed and self._emit(self._notice(owed) + "\n") else 0
            with self._changed:
                self._dropped -= told
                self._characters -= len(self._backlog.popleft())
                self._changed.notify_all()

    def _next(self) -> str:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self.closed)
            return self._backlog[0] if self._backlog else ""

    def _emit(self, text: str) -> bool:
        try:
            if self._stream in (sys.__stdout__, sys.__stderr__):
                # Past Python's buffer, whose lock the interpreter needs in order to exit.
                _write_all(self.fileno(), text.encode(self.encoding, "backslashreplace"))
            else:
                print(text, end="", file=self._stream, flush=True)
        except (OSError, ValueError):  # the reader has gone, or the disk is full
            return False
        return True


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # some parents hand down a pipe that does not wait
            select.select([], [descriptor], [])
