"""What a peer is doing before it takes requests, for the page to show."""

from typing import NamedTuple

from peerd.protocol.engine import OnProgress


class Stage(NamedTuple):
    label: str
    done: int = 0  # bytes
    total: int = 0


class Startup:
    def __init__(self, progress: OnProgress) -> None:
        """`progress` is the terminal's."""
        self.stage = Stage("Starting")
        self._progress = progress

    def begin(self, label: str) -> None:
        self.stage = Stage(label)

    def report(self, label: str, done: int, total: int) -> None:
        """From any thread."""
        self.stage = Stage(label, done, total)
        self._progress(label, done, total)
