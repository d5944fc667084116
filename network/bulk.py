"""A channel for ranges of one file, to a peer's usual port, for the holder of a ticket.

libp2p's layers cost ten times the processor time, and on the loop. This blocks, so it runs on other threads.
"""

import contextlib
import itertools
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import trio
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from peerd.network.transport import BULK_GREETING
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.stock import MemberLost, Piece, Ticket
from peerd.protocol.wire.pacing import MOST_CHUNK_BYTES, Pace

_HEADER = struct.Struct("!I?")  # the payload's length, and whether its sender sees inference running
_NONCE = struct.Struct("!?3xQ")  # whether its sender dialled, and the frame's number
_REQUEST = struct.Struct("!QI")  # an offset and a length
_TAG_BYTES = 16
_REQUESTS = 256  # They fit a socket's buffer, so the two sides never both wait to write.
_HEAD_START_SECONDS = 0.05


class Channel:
    """Raises `MemberLost`. A ticket opens only one, so no nonce is used twice with its secret."""

    def __init__(self, sock: socket.socket, secret: bytes, *, dialled: bool) -> None:
        sock.settimeout(limits.TRANSFER_SILENCE_SECONDS)
        with contextlib.suppress(OSError):  # macOS refuses this on a connection that was already reset.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._arriving = sock, sock.makefile("rb")
        self._cipher, self._dialled = ChaCha20Poly1305(secret), dialled
        self._sent, self._received = itertools.count(), itertools.count()
        self._pace = Pace()

    def give(self, read: Callable[[int, int], bytes], is_busy: Callable[[], bool]) -> None:
        """Answers requests with `read(offset, length)` until the other side leaves."""
        with _breaking():
            self._socket.sendall(BULK_GREETING)
            while True:
                offset, length = _REQUEST.unpack(self._receive(_REQUEST.size)[0])
                if length > MOST_CHUNK_BYTES:
                    raise MemberLost("it asked for too much at once")
                self._send(read(offset, length), is_busy())

    def take(self, ranges: Iterable[Piece], is_busy: Callable[[], bool]) -> Iterator[bytes]:
        """Their bytes in order, in chunks that each lie within one range."""
        pace, requests = self._pace, self._requests(ranges)
        awaited: deque[tuple[int, int, float]] = deque()
        asked = 0
        pace.start()
        with _breaking():
            while True:
                while not awaited or (asked + pace.chunk <= pace.window and len(awaited) < _REQUESTS):
                    if (request := next(requests, None)) is None:
                        break
                    asked += request.size
                    awaited.append((request.size, asked, time.monotonic()))
                    self._send(_REQUEST.pack(*request))
                if not awaited:
                    return
                length, asked_then, began = awaited.popleft()
                chunk, giver_is_busy = self._receive(length)
                pace.note(time.monotonic() - began, asked_then, yielding=giver_is_busy or is_busy())
                asked -= length
                yield chunk

    def interrupt(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._arriving.close()
        self._socket.close()

    def _requests(self, ranges: Iterable[Piece]) -> Iterator[Piece]:
        """The first is for one byte, whose trip is the path's alone."""
        most = 1
        for each in ranges:
            at = each.offset
            while at < each.end:
                yield (request := Piece(at, min(most or self._pace.chunk, each.end - at)))
                at, most = request.end, 0

    def _send(self, payload: bytes, busy: bool = False) -> None:
        header, nonce = _HEADER.pack(len(payload), busy), _NONCE.pack(self._dialled, next(self._sent))
        self._socket.sendall(header + self._cipher.encrypt(nonce, payload, header))

    def _receive(self, length: int) -> tuple[bytes, bool]:
        if len(header := self._arriving.read(_HEADER.size)) < _HEADER.size:
            raise MemberLost("it hung up")
        stated, busy = _HEADER.unpack(header)
        if stated != length:
            raise MemberLost("it sent another length than was asked for")
        nonce = _NONCE.pack(not self._dialled, next(self._received))
        return self._cipher.decrypt(nonce, self._arriving.read(length + _TAG_BYTES), header), busy


@contextlib.contextmanager
def _breaking() -> Iterator[None]:
    try:
        yield
    except InvalidTag:
        raise MemberLost("its bytes were cut short or changed on the way") from None
    except OSError as error:
        raise MemberLost(error.strerror or str(error)) from None


async def dial_bulk(contact: Contact, ticket: Ticket) -> Channel:
    """At whichever address takes the ticket first."""
    opened: list[socket.socket] = []

    async def attempt(address: Address) -> None:
        with contextlib.suppress(OSError, ValueError, trio.BrokenResourceError):
            stream = await trio.open_tcp_stream(address.host, address.port)
            with stream.socket:
                await stream.send_all(BULK_GREETING + ticket.id)
                answer = b""
                while (left := len(BULK_GREETING) - len(answer)) and (
                    more := await stream.receive_some(left)
                ):
                    answer += more
                if answer == BULK_GREETING and not opened:
                    opened.append(socket.socket(fileno=stream.socket.detach()))
                    nursery.cancel_scope.cancel()

    with trio.move_on_after(limits.TRANSFER_SILENCE_SECONDS):
        async with trio.open_nursery() as nursery:
            for address in contact.addresses:
                nursery.start_soon(attempt, address)
                await trio.sleep(_HEAD_START_SECONDS if address != contact.addresses[-1] else 0)
    if not opened:
        raise MemberLost("none of its addresses took the ticket")
    return Channel(opened[0], ticket.secret, dialled=True)
