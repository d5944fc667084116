"""How messages become bytes on a connection, and back."""

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from peerd.protocol import limits, version
from peerd.protocol.errors import DECODE_ERRORS
from peerd.protocol.membership.records import Name
from peerd.protocol.wire.messages import WireMessage

_HEADER = struct.Struct("!IIB")  # payload bytes, link number, kind
_PIECE_HEADER = struct.Struct("!II")  # where the piece begins, the whole message's bytes
_encoder = msgspec.msgpack.Encoder()
_message_decoder: msgspec.msgpack.Decoder[WireMessage] = msgspec.msgpack.Decoder(WireMessage)


class Malformed(Exception):
    pass


class Kind(enum.IntEnum):
    """A frame of any other kind is skipped."""

    GREETING = 0
    HEARTBEAT = 1
    OPEN = 2  # the payload names a service
    MESSAGE = 3
    CLOSE = 4  # the payload gives a reason
    RETIRE = 5  # the sender has no links here, and will open none
    STAY = 6  # refuses a RETIRE that crossed a new link
    PIECE = 7  # of a large message
    CREDIT = 8  # answers each PIECE


class Frame(NamedTuple):
    kind: int
    link: int = 0
    payload: bytes = b""

    def encode(self) -> bytes:
        return _HEADER.pack(len(self.payload), self.link, self.kind) + self.payload


def piece_of(message: Frame, start: int, size: int) -> Frame:
    header = _PIECE_HEADER.pack(start, len(message.payload))
    return Frame(Kind.PIECE, message.link, header + memoryview(message.payload)[start : start + size])


class PieceReader:
    """Joins one link's pieces. A message that its sender gave up is replaced by the next."""

    def __init__(self) -> None:
        self._message = bytearray()

    def feed(self, payload: bytes) -> bytearray | None:
        """The message that this piece completes."""
        if len(payload) <= _PIECE_HEADER.size:
            raise Malformed("a piece of a message is empty")
        start, total = _PIECE_HEADER.unpack_from(payload)
        if start == 0:
            self._message = bytearray()
        end = start + len(payload) - _PIECE_HEADER.size
        if start != len(self._message) or not end <= total <= limits.FRAME_BYTES:
            raise Malformed(f"bytes {start:,} to {end:,} do not continue a message of {total:,}")
        self._message += memoryview(payload)[_PIECE_HEADER.size :]
        if end < total:
            return None
        whole, self._message = self._message, bytearray()
        return whole


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Frame]:
        """The frames that `data` completes. One that is too large is refused on its header alone."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            size, link, kind = _HEADER.unpack_from(buffer)
            if size > limits.FRAME_BYTES:
                raise Malformed(f"a frame of {size:,} bytes is over the limit of {limits.FRAME_BYTES:,}")
            end = _HEADER.size + size
            if len(buffer) < end:
                return
            payload = bytes(buffer[_HEADER.size : end])
            del buffer[:end]
            yield Frame(kind, link, payload)


class Greeting(msgspec.Struct, frozen=True):
    """The first frame in each direction."""

    release: Name = version.RELEASE
    wire: int = version.WIRE
    oldest_wire: int = version.OLDEST_WIRE

    def frame(self) -> Frame:
        return Frame(Kind.GREETING, payload=_encoder.encode(self))

    def check(self, frame: Frame) -> "Greeting":
        """The other side's. Raises unless `frame` greets us from a release that we can talk to."""
        if frame.kind != Kind.GREETING:
            raise Malformed("it did not begin with a greeting")
        try:
            theirs = msgspec.msgpack.decode(frame.payload, type=Greeting)
        except DECODE_ERRORS as error:
            raise Malformed(f"its greeting is malformed: {error}") from None
        if theirs.wire < self.oldest_wire or self.wire < theirs.oldest_wire:
            raise Malformed(
                f"it runs peerd {theirs.release} (protocol {theirs.wire}) and this is peerd {self.release} "
                f"(protocol {self.wire}); upgrade the older one"
            )
        return theirs


def encode_message(message: WireMessage) -> bytes:
    return _encoder.encode(message)


def decode_message(payload: bytes | bytearray) -> WireMessage:
    try:
        return _message_decoder.decode(payload)
    except DECODE_ERRORS as error:
        raise Malformed(f"malformed message: {str(error)[:200]}") from None
