"""A leg's output at each position, in pages, so that memory is taken only as it fills."""

import numpy as np

from peerd.engine.backend import Floats


class Outputs:
    __slots__ = ("_page", "_pages", "_width", "length")

    def __init__(self, width: int, page: int) -> None:
        self.length = 0
        self._width = width
        self._page = page
        self._pages: list[Floats] = []

    def append(self, rows: Floats) -> None:
        done = 0
        while done < len(rows):
            offset = self.length % self._page
            if offset == 0:
                self._pages.append(np.empty((self._page, self._width), np.float32))
            count = min(self._page - offset, len(rows) - done)
            self._pages[-1][offset : offset + count] = rows[done : done + count]
            self.length += count
            done += count

    def read(self, start: int, end: int) -> Floats:
        """At least one position. The result may be a view, which the next change overwrites."""
        assert 0 <= start < end <= self.length
        first, offset = divmod(start, self._page)
        pages = self._pages[first : -(-end // self._page)]
        pages[-1] = pages[-1][: (end - 1) % self._page + 1]
        pages[0] = pages[0][offset:]
        return pages[0] if len(pages) == 1 else np.concatenate(pages)

    def truncate(self, length: int) -> None:
        if length < self.length:
            self.length = length
            del self._pages[-(-length // self._page) :]

    def copy_prefix(self, source: "Outputs", length: int) -> None:
        self._pages = [page.copy() for page in source._pages[: -(-length // self._page)]]
        self.length = length
