"""The rules of flow control: what goes first on a connection, and how much may be on its way."""

import enum
import math
from collections import deque
from typing import NamedTuple

from peerd.protocol import limits
from peerd.protocol.requests.hidden_states import Rows
from peerd.protocol.wire.messages import OpenLeg, Step, WireMessage

_PARTS_PER_WINDOW = 4


class Lane(enum.IntEnum):
    """In the order in which they are sent."""

    CONTROL = 0
    DECODING = 1
    PROMPTS = 2


def lane_of(message: WireMessage) -> Lane:
    match message:
        case Step(ids=ids, samples=samples) if samples == len(ids) <= 1 + limits.GUESSES:
            return Lane.DECODING
        case Step() | Rows() | OpenLeg():
            return Lane.PROMPTS
    return Lane.CONTROL


class _Part(NamedTuple):
    sent: float
    size: int
    in_flight: int  # bytes, as it left and with its own


class CreditWindow:
    """How many bytes may await the receiver's credit.

    It holds what the path carries in a round trip plus `LINK_DELAY_SECONDS`. So a fast link is filled, and on
    a slow one the queue stays here, where it can be overtaken or dropped, and not in a socket or a router.
    """

    def __init__(self) -> None:
        self.size: float = limits.LEAST_CREDIT_BYTES
        self.in_flight = 0
        self._parts: deque[_Part] = deque()
        self._shortest_trip = math.inf

    @property
    def next_part_bytes(self) -> int:
        """0 while the window is full."""
        return int(self.size) // _PARTS_PER_WINDOW if self.in_flight < self.size else 0

    def spend(self, size: int, now: float) -> None:
        self.in_flight += size
        self._parts.append(_Part(now, size, self.in_flight))

    def credit(self, now: float) -> None:
        """The oldest part has been read."""
        if not self._parts:
            return
        part = self._parts.popleft()
        self.in_flight -= part.size
        trip = now - part.sent
        self._shortest_trip = min(self._shortest_trip, trip)
        wanted_trip = self._shortest_trip + limits.LINK_DELAY_SECONDS
        fitting = part.in_flight * wanted_trip / max(trip, wanted_trip / 2)
        # A quick trip with little in flight says nothing against a larger window.
        size = fitting if trip > wanted_trip else max(self.size, fitting)
        self.size = min(max(size, limits.LEAST_CREDIT_BYTES), limits.MOST_CREDIT_BYTES)
