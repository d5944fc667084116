"""The steps of a prompt that are on their way round a route."""

from collections import deque

import trio

from peerd.protocol import limits


class StepWindow:
    def __init__(self, places: trio.Semaphore | None = None) -> None:
        """Routes that are given the same `places` share one window, in the order in which they ask."""
        self.ends: deque[int] = deque()
        self._places = places or trio.Semaphore(limits.WINDOW_STEPS)

    async def enter(self, end: int) -> bool:
        """False if it is full. Only a route with no step on its way, and so nothing to relay, may wait."""
        if self._places.value:
            self._places.acquire_nowait()
        elif self.ends:
            return False
        else:
            await self._places.acquire()
        self.ends.append(end)
        return True

    def leave(self) -> int:
        self._places.release()
        return self.ends.popleft()

    def empty(self) -> None:
        while self.ends:
            self.leave()
