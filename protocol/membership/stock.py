"""What members tell each other of the model files that they have, each known by its SHA-256."""

import struct
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, NamedTuple

import msgspec

from peerd.protocol import limits
from peerd.protocol.model import PIECE_HASH_BYTES

WEIGHTS_SERVICE = "weights"
TICKET_BYTES = 16
SECRET_BYTES = 32

_ENTRY = struct.Struct(f"!QQ{PIECE_HASH_BYTES}s")
Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Piece(NamedTuple):
    """A file's header or one of its tensors: what is fetched, kept and checked as one."""

    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class MemberLost(Exception):
    """A transfer broke off, or could not begin."""


class AskStock(msgspec.Struct, frozen=True, tag="ask_stock"):
    file: Sha256


class Stock(msgspec.Struct, frozen=True, tag="stock"):
    """The pieces that a member has of one file, with the hashes that it believes them to have."""

    size: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 0  # of the file
    whole: bool = False
    pieces: Annotated[bytes, msgspec.Meta(max_length=limits.OFFERED_PIECES * _ENTRY.size)] = b""

    @classmethod
    def of(cls, size: int, hashes: Mapping[Piece, bytes], *, whole: bool) -> "Stock":
        listed = sorted(hashes)[: limits.OFFERED_PIECES]
        return cls(size, whole, b"".join(_ENTRY.pack(*piece, hashes[piece]) for piece in listed))

    def hashes(self) -> dict[Piece, bytes]:
        """In the file's order. Empty unless they can all be pieces of one file."""
        if len(self.pieces) % _ENTRY.size:
            return {}
        hashes = {Piece(offset, size): digest for offset, size, digest in _ENTRY.iter_unpack(self.pieces)}
        in_order = all(one.end <= other.offset for one, other in pairwise([*hashes, Piece(self.size, 0)]))
        return hashes if in_order and all(piece.size for piece in hashes) else {}


class AskTicket(msgspec.Struct, frozen=True, tag="ask_ticket"):
    file: Sha256


class Ticket(msgspec.Struct, frozen=True, tag="ticket"):
    """Opens one bulk channel for that file, which lasts no longer than the link that the ticket came on."""

    id: Annotated[bytes, msgspec.Meta(min_length=TICKET_BYTES, max_length=TICKET_BYTES)]
    secret: Annotated[bytes, msgspec.Meta(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
