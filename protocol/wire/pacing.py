"""How much of a weight file its receiver may have asked for at once."""

import math
from collections import deque

LEAST_WINDOW_BYTES = 16 << 10
MOST_WINDOW_BYTES = 8 << 20
MOST_CHUNK_BYTES = 256 << 10

# The queue that a transfer may keep on its path. Wi-Fi needs a long one to reach its speed.
_IDLE_QUEUE_SECONDS = 0.025
_YIELDING_QUEUE_SECONDS = 0.001
_SHARE_OF_TRIP = 0.15  # more of either on a long path, where tokens are slow anyway
_REMEMBERED_STARTS = 8
_SMOOTHED_TRIPS = 4


class Pace:
    """As in LEDBAT, the window shrinks when trips grow longer than the shortest, whoever's queue it is."""

    def __init__(self) -> None:
        self.window: float = LEAST_WINDOW_BYTES
        self.chunk = LEAST_WINDOW_BYTES // 2
        self._shortest: deque[float] = deque([math.inf], _REMEMBERED_STARTS)
        self._fitting: deque[float] = deque(maxlen=_SMOOTHED_TRIPS)

    def start(self) -> None:
        """Nothing is on its way, so the next trip shows the path without our queue. The path may change."""
        self._shortest.append(math.inf)

    def note(self, trip: float, asked: int, *, yielding: bool) -> None:
        """A chunk came `trip` seconds after its request, which made `asked` bytes outstanding."""
        self._shortest[-1] = min(self._shortest[-1], trip)
        shortest = min(self._shortest)
        queue = (_YIELDING_QUEUE_SECONDS if yielding else _IDLE_QUEUE_SECONDS) + _SHARE_OF_TRIP * shortest
        wanted = shortest + queue
        if trip > wanted:
            self._fitting.append(asked * wanted / trip)
        else:  # A window that had no room for another chunk was full.
            used = max(asked, self.window) if asked + self.chunk > self.window else asked
            self._fitting.append(max(self.window, used * wanted / max(trip, wanted / 2)))
        # One late chunk may be only a thread that woke late.
        self.window = min(max(LEAST_WINDOW_BYTES, *self._fitting), MOST_WINDOW_BYTES)
        self.chunk = int(min(max(self.window * queue / wanted, LEAST_WINDOW_BYTES) / 2, MOST_CHUNK_BYTES))
