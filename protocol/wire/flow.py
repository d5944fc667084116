"""The rules of flow control: what goes first on a connection, and how much may be on its way."""

import enum
import math
from collections import deque
from typing import NamedTuple

from peerd.protocol import limits
from peerd.protocol.requests.hidden_states import Rows
from peerd.protocol.wire.messages import Advance, Follow, Lent, OpenLeg, Step, WireMessage

_PIECES_PER_WINDOW = 4
_HALF_LIFE_SECONDS = 1.0  # of a window that is not used, since the path may have slowed meanwhile
# Senders that share a queue would each take the others' delay for the path's, and add their own without end.
_LONGEST_RELEARNED_TRIP_SECONDS = 0.3


class Lane(enum.IntEnum):
    """In the order in which they are sent."""

    CONTROL = 0
    SHORT_STEPS = 1  # decoding, and prompts that add only a few tokens
    PROMPTS = 2
    BACKGROUND = 3  # only while the others are empty


def is_short(tokens: int) -> bool:
    return tokens <= 1 + limits.GUESSES


def lane_of(message: WireMessage) -> Lane:
    match message:
        case Step(ids=ids) if is_short(len(ids)):
            return Lane.SHORT_STEPS
        case Step() | Rows() | OpenLeg():
            return Lane.PROMPTS
        case Follow() | Advance() | Lent():
            return Lane.BACKGROUND
    return Lane.CONTROL


class _Piece(NamedTuple):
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
        self._pieces: deque[_Piece] = deque()
        self._shortest_trip = math.inf
        self._used = 0.0  # when it was last half full

    def next_piece_bytes(self, now: float) -> int:
        """0 while the window is full."""
        if 2 * self.in_flight >= self.size:
            self._used = now
        elif (halvings := (now - self._used) // _HALF_LIFE_SECONDS) >= 1:
            self.size, self._used = max(self.size * 0.5**halvings, limits.LEAST_CREDIT_BYTES), now
        return int(self.size) // _PIECES_PER_WINDOW if self.in_flight < self.size else 0

    def takes_whole(self, size: int) -> bool:
        """A wide model's token is a little over a piece, and cutting it would double the writes."""
        return self.in_flight + size <= self.size * (1 - 1 / _PIECES_PER_WINDOW)

    def spend(self, size: int, now: float) -> None:
        self.in_flight += size
        self._pieces.append(_Piece(now, size, self.in_flight))

    def credit(self, now: float) -> None:
        """The oldest piece has been read."""
        if not self._pieces:
            return
        piece = self._pieces.popleft()
        self.in_flight -= piece.size
        trip = now - piece.sent
        if self.size == limits.LEAST_CREDIT_BYTES:  # so the delay is hardly ours: the path may have changed
            self._shortest_trip = max(self._shortest_trip, min(trip, _LONGEST_RELEARNED_TRIP_SECONDS))
        self._shortest_trip = min(self._shortest_trip, trip)
        wanted_trip = self._shortest_trip + limits.LINK_DELAY_SECONDS
        fitting = piece.in_flight * wanted_trip / max(trip, wanted_trip / 2)
        # A quick trip with little in flight says nothing against a larger window.
        size = fitting if trip > wanted_trip else max(self.size, fitting)
        self.size = min(max(size, limits.LEAST_CREDIT_BYTES), limits.MOST_CREDIT_BYTES)
