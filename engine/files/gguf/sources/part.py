"""What every source of a model's files offers."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from peerd.engine.files.gguf.header import Header
from peerd.engine.files.pieces.piece import Location, WholeFile
from peerd.protocol.engine import OnProgress
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import PIECE_HASH_BYTES


class Identity(NamedTuple):
    """A part's entries in a manifest."""

    sha256: str
    pieces: bytes = b""  # empty unless someone has read the whole file

    def hashes(self, header: Header) -> dict[Piece, bytes]:
        """Empty unless they can be of a file with as many pieces."""
        if len(self.pieces) != len(header.pieces) * PIECE_HASH_BYTES:
            return {}
        starts = range(0, len(self.pieces), PIECE_HASH_BYTES)
        hashes = (self.pieces[start : start + PIECE_HASH_BYTES] for start in starts)
        return dict(zip(header.pieces, hashes, strict=True))

    def denies(self, header: Header) -> bool:
        return bool(self.pieces) and not self.pieces.startswith(header.hash)


class Part(Protocol):
    """One of a model's files. `open` comes first, and `identify` before any tensor is asked for."""

    header: Header

    @property
    def stated_sha256(self) -> str | None:
        """What the Hub or Ollama says, without the file being read."""

    def open(self, progress: OnProgress) -> None:
        """Reads the header."""

    def identify(self, swarms: Identity | None, progress: OnProgress) -> Identity | None:
        """None if it is plainly not the swarm's file. It may replace a header that it finds damaged."""

    def whole(self) -> WholeFile | None:
        """If all of it is on this machine."""

    def has(self, piece: Piece) -> bool:
        """Whether it is on this machine already."""

    def claim(self, pieces: Collection[Piece]) -> int:
        """Keeps them from being freed. Returns how many of their bytes are still to come."""

    def fetch(self, pieces: Collection[Piece], progress: OnProgress) -> None:
        """Downloads those that are not."""

    def locate(self, piece: Piece, progress: OnProgress) -> Location:
        """Downloads it if need be, and checks it."""


class Found(NamedTuple):
    """What a model's name stands for."""

    name: str
    parts: Sequence[Part]
    revision: str | None = None  # its commit, if it is on the Hub
    defaults: Mapping[str, int | float] = {}  # for sampling, kept beside the files
    stops: tuple[str, ...] = ()  # likewise
