"""Many links over one connection. Opening one costs no round trip."""

import itertools
from collections.abc import Callable
from typing import Protocol

from peerd.protocol import limits
from peerd.protocol.requests.events import Done, Error
from peerd.protocol.requests.hidden_states import Compute, Rows
from peerd.protocol.wire.flow import Lane, lane_of
from peerd.protocol.wire.frames import Frame, Kind, Malformed, PieceReader, decode_message, encode_message
from peerd.protocol.wire.links import Mailbox
from peerd.protocol.wire.messages import SESSION_SERVICE, Cancel, Generate, LinkLost, Release, WireMessage

_REASON_BYTES = 1024


class Sender(Protocol):
    """Takes a table's frames to the other side."""

    def queue(self, frame: Frame, lane: Lane) -> None: ...

    def discard(self, link: int) -> None: ...

    def room(self, lane: Lane) -> int: ...

    def on_room(self, lane: Lane, wake: Callable[[], object]) -> None: ...


class MultiplexedLink:
    def __init__(self, table: "LinkTable", number: int, mailbox: Mailbox, service: str | None = None) -> None:
        self._table = table
        self.number = number
        self.mailbox = mailbox
        self.service = service  # set on the side that serves it
        self.pieces = PieceReader()
        self.answering = False  # it brought a request that has not ended

    @property
    def remote(self) -> str:
        return self._table.remote

    def send(self, message: WireMessage) -> None:
        if self.number not in self._table.links:
            return
        payload = encode_message(message)
        if len(payload) > limits.FRAME_BYTES:
            self.fail(f"a message of {len(payload):,} bytes is over the limit of {limits.FRAME_BYTES:,}")
        else:
            self._table.sender.queue(Frame(Kind.MESSAGE, self.number, payload), lane_of(message))
        if self.answering and isinstance(message, Done | Error):
            self.answering = False
            if self._table.objection:
                self.fail(self._table.objection)

    def deliver(self, message: WireMessage) -> None:
        if self._table.objection and not isinstance(message, Cancel | Release | Rows):
            self.fail(self._table.objection)
        elif not self.mailbox.offer(self, message):
            self.fail("the receiver's mailbox is full")
        elif self.service == SESSION_SERVICE and isinstance(message, Generate | Compute):
            self.answering = True

    def room(self, lane: Lane) -> int:
        return self._table.sender.room(lane) if self.number in self._table.links else limits.BACKLOG_BYTES

    def on_room(self, lane: Lane, wake: Callable[[], object]) -> None:
        self._table.sender.on_room(lane, wake)

    def discard(self) -> None:
        if self.number in self._table.links:  # or its closing would be dropped too
            self._table.sender.discard(self.number)

    def close(self, reason: str = "the link was closed") -> None:
        if self._table.links.pop(self.number, None):
            closing = Frame(Kind.CLOSE, self.number, reason.encode()[:_REASON_BYTES])
            self._table.sender.queue(closing, Lane.CONTROL)

    def fail(self, reason: str) -> None:
        if self.number in self._table.links:
            self.mailbox.offer(self, LinkLost(reason))
            self.close(reason)


# Gives the mailbox for a new link to a service, or None if this peer does not run that service.
Accept = Callable[[str, MultiplexedLink], Mailbox | None]


class LinkTable:
    """One side's links. It turns calls into frames for `sender`, and frames into letters."""

    def __init__(self, remote: str, sender: Sender, accept: Accept, *, dialled: bool) -> None:
        self.remote = remote
        self.sender = sender
        self.links: dict[int, MultiplexedLink] = {}
        self.objection: str | None = None  # why the other side may start nothing more
        self._accept = accept
        self._parity = int(dialled)  # each side numbers its own links, so they never collide
        self._numbers = itertools.count(self._parity, 2)

    def open(self, service: str, mailbox: Mailbox) -> MultiplexedLink:
        link = MultiplexedLink(self, next(self._numbers) % 2**32, mailbox)
        self.links[link.number] = link
        self.sender.queue(Frame(Kind.OPEN, link.number, service.encode()), Lane.CONTROL)
        return link

    def handle(self, frame: Frame) -> None:
        """Raises `Malformed` only if the connection as a whole cannot go on."""
        link = self.links.get(frame.link)
        if frame.kind == Kind.OPEN:
            if link is not None or frame.link % 2 == self._parity:
                raise Malformed(f"it opened link {frame.link}, which is not its to open")
            self._take(frame.link, _text(frame.payload))
        elif frame.kind == Kind.CLOSE:
            self.sender.discard(frame.link)
            if link is not None:
                del self.links[frame.link]
                link.mailbox.offer(link, LinkLost(_text(frame.payload)))
        elif link is not None and frame.kind in (Kind.MESSAGE, Kind.PIECE):  # else it crossed our closing
            try:
                payload = link.pieces.feed(frame.payload) if frame.kind == Kind.PIECE else frame.payload
                if payload is not None:
                    link.deliver(decode_message(payload))
            except Malformed as error:
                link.fail(str(error))

    def _take(self, number: int, service: str) -> None:
        link = self.links[number] = MultiplexedLink(self, number, Mailbox(), service)
        if self.objection:
            link.close(self.objection)
        elif len(self.links) > limits.LINKS_PER_CONNECTION:
            link.close(f"the connection already carries {limits.LINKS_PER_CONNECTION} links")
        elif (mailbox := self._accept(service, link)) is None:
            link.close("the peer is starting, stopping or full")
        else:
            link.mailbox = mailbox

    def shut_out(self, objection: str, *, finish: bool) -> None:
        """With `finish`, requests that are being answered go on to their ends."""
        self.objection = objection
        for link in list(self.links.values()):
            if not (finish and link.answering):
                link.discard()
                link.mailbox.offer(link, LinkLost(objection, peer_lost=True))
                link.close(objection)

    def lose_all(self, reason: str) -> None:
        links, self.links = self.links, {}
        for link in links.values():
            link.mailbox.offer(link, LinkLost(reason, peer_lost=True))


def _text(payload: bytes) -> str:
    return payload[:_REASON_BYTES].decode(errors="replace")
