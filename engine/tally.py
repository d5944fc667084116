"""Counts a sequence's tokens for the penalties, reading each of them once."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Tally:
    """How often each token occurs from some position on. Whoever replaces tokens must `rewind` it."""

    def __init__(self) -> None:
        self._clear(start=0)

    def _clear(self, start: int) -> None:
        self._start = start
        self._rows = array("q")  # for each position, its token's row in the two below
        self._ids = array("q")  # in the order of first appearance, so going back only ever drops the last
        self._counts = array("q")
        self._row_of: dict[int, int] = {}

    def count(self, tokens: Sequence[int], start: int, end: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The distinct ids of `tokens[start:end]`, and how often each occurs there."""
        if start != self._start:
            self._clear(start)
        self.rewind(end)
        for token in tokens[start + len(self._rows) : end]:
            row = self._row_of.setdefault(token, len(self._ids))
            if row == len(self._ids):
                self._ids.append(token)
                self._counts.append(0)
            self._counts[row] += 1
            self._rows.append(row)
        return np.array(self._ids, np.intp), np.array(self._counts, np.intp)

    def rewind(self, position: int) -> None:
        while self._rows and self._start + len(self._rows) > position:
            row = self._rows.pop()
            self._counts[row] -= 1
            if not self._counts[row]:
                self._counts.pop()
                del self._row_of[self._ids.pop()]


class Tallies:
    """One sequence's: the repetition penalty counts its whole context, and the other two its answer."""

    def __init__(self) -> None:
        self.context = Tally()
        self.answer = Tally()

    def rewind(self, position: int) -> None:
        self.context.rewind(position)
        self.answer.rewind(position)
