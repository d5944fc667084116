"""Logs the records that a peer ignores, without letting their senders flood the log."""

import math

import trio
from structlog.typing import FilteringBoundLogger

_LINES = 10
_WINDOW_SECONDS = 60.0


class Complaints:
    def __init__(self, log: FilteringBoundLogger) -> None:
        self._log = log
        self._window_ends = -math.inf
        self._logged: set[tuple[str, str]] = set()
        self._unlogged = 0

    def note(self, remote: str, reason: str) -> None:
        if trio.current_time() >= self._window_ends:
            self._window_ends = trio.current_time() + _WINDOW_SECONDS
            self._logged.clear()
        if (remote, reason) in self._logged or len(self._logged) >= _LINES:
            self._unlogged += 1
            return
        self._logged.add((remote, reason))
        self._log.warning("record ignored", remote=remote, reason=reason, unlogged_before=self._unlogged)
        self._unlogged = 0
