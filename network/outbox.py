"""What waits to be sent on one connection, and in which order it leaves."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import trio

from peerd.protocol import limits
from peerd.protocol.wire.flow import CreditWindow, Lane
from peerd.protocol.wire.frames import Frame, Kind, piece_of

_PIECES_PER_ROUND = 4  # of which the last lane gets one, so that no crowd of short steps starves it


@dataclass
class _Waiting:
    frame: Frame
    lane: Lane
    sent: int = 0


class Outbox:
    """Small frames leave at once. Large messages leave in pieces, against the receiver's credit.

    A link's frames keep their order. The links of a lane take turns, a message each.
    """

    def __init__(self, note_queued: Callable[[bool], None]) -> None:
        """`note_queued` hears whether the frame is alone, so that no other is worth waiting for."""
        self._note_queued = note_queued
        self.gives_credit: bool | None = None  # of the receiver, once it has greeted
        self.window = CreditWindow()
        self.backlog = dict.fromkeys(Lane, 0)  # bytes
        self._ready = bytearray()
        self._queues: dict[int, deque[_Waiting]] = {}  # by link; each begins with a large message
        self._turns: dict[Lane, dict[int, None]] = {lane: {} for lane in Lane}  # ordered sets of links
        self._wakers: dict[Lane, dict[Callable[[], object], None]] = {lane: {} for lane in Lane}
        self._pieces_sent = 0
        self._last_link: int | None = None  # that queued a frame

    @property
    def unsent_bytes(self) -> int:
        return len(self._ready) + sum(self.backlog.values())

    def put(self, frame: Frame) -> None:
        """Ahead of all that waits for credit."""
        self._ready += frame.encode()
        self._note_queued(False)

    def queue(self, frame: Frame, lane: Lane) -> None:
        """While links alternate, their steps are batches, which must arrive together to run together."""
        link = frame.link
        if link not in self._queues and _is_small(frame):
            self._ready += frame.encode()
        else:
            if link not in self._queues:
                self._queues[link] = deque()
                self._turns[lane][link] = None
            self._queues[link].append(_Waiting(frame, lane))
            self.backlog[lane] += len(frame.payload)
        alone, self._last_link = link == self._last_link, link
        self._note_queued(alone)

    def discard(self, link: int) -> None:
        if queue := self._queues.pop(link, None):
            del self._turns[queue[0].lane][link]
            for waiting in queue:
                self._relieve(waiting.lane, len(waiting.frame.payload) - waiting.sent)

    def clear(self) -> None:
        self._ready.clear()
        for link in list(self._queues):
            self.discard(link)

    def room(self, lane: Lane) -> int:
        return limits.BACKLOG_BYTES - self.backlog[lane]

    def on_room(self, lane: Lane, wake: Callable[[], object]) -> None:
        self._wakers[lane][wake] = None

    def take(self) -> bytes:
        """The bytes to write now, which may be none. A piece at most, so that control can follow each."""
        if self._queues and self.gives_credit is not None and (most := self._most_bytes()):
            lanes = [lane for lane in Lane if self._turns[lane]]
            lanes = [lane for lane in lanes if lane is not Lane.BACKGROUND] or lanes
            self._pieces_sent += 1
            self._advance(lanes[0 if self._pieces_sent % _PIECES_PER_ROUND else -1], most)
        data = bytes(self._ready)
        self._ready.clear()
        return data

    def _most_bytes(self) -> int:
        """A peer of wire 1 takes only whole messages, and only the pipe holds us back."""
        return self.window.next_piece_bytes(trio.current_time()) if self.gives_credit else limits.FRAME_BYTES

    def _advance(self, lane: Lane, most: int) -> None:
        link = next(iter(self._turns[lane]))
        queue = self._queues[link]
        head = queue[0]
        size = len(head.frame.payload) - head.sent
        if size > most and not (lane == Lane.SHORT_STEPS and self.window.takes_whole(size)):
            size = most
        if self.gives_credit:
            self._ready += piece_of(head.frame, head.sent, size).encode()
            self.window.spend(size, trio.current_time())
        else:
            self._ready += head.frame.encode()
        head.sent += size
        if head.sent == len(head.frame.payload):
            del self._turns[lane][link]
            queue.popleft()
            self._rejoin(link, queue)
        self._relieve(lane, size)

    def _rejoin(self, link: int, queue: deque[_Waiting]) -> None:
        while queue and _is_small(queue[0].frame):
            small = queue.popleft()
            self._ready += small.frame.encode()
            self._relieve(small.lane, len(small.frame.payload))
        if queue:
            self._turns[queue[0].lane][link] = None
        else:
            del self._queues[link]

    def _relieve(self, lane: Lane, size: int) -> None:
        self.backlog[lane] -= size
        if self._wakers[lane] and self.room(lane) > 0:
            wakers, self._wakers[lane] = self._wakers[lane], {}
            for wake in wakers:
                wake()


def _is_small(frame: Frame) -> bool:
    return frame.kind != Kind.MESSAGE or len(frame.payload) <= limits.SMALL_MESSAGE_BYTES
