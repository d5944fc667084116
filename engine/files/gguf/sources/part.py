"""What every source of a model's files offers."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from peerd.engine.files.gguf.header import Header, Piece
from peerd.engine.files.memo import recall, remember
from peerd.engine.files.stamps import Stamp, changed
from peerd.engine.files.weights import readable
from peerd.protocol.engine import OnProgress
from peerd.protocol.model import PIECE_HASH_BYTES

CHUNK_BYTES = 1 << 20  # still in the processor's cache when it is hashed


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


class Location(NamedTuple):
    """Where a piece lies on this machine. What is read is what was hashed, as long as the stamp stands."""

    path: Path
    stamp: Stamp
    offset: int

    def read(self, start: int, end: int) -> NDArray[np.uint8]:
        values = np.empty(end - start, np.uint8)
        with readable(), self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(values.data) != values.size or Stamp.of(os.fstat(file.fileno())) != self.stamp:
                raise changed(self.path)
        return values

    def hash(self, size: int) -> bytes:
        """Remembered, like a whole file's, unless that would take longer."""
        key = f"blake3 {self.path.resolve()} {tuple(self.stamp)} {self.offset} {size}"
        if size > CHUNK_BYTES and (known := recall(key, bytes)):
            return known
        hasher = blake3()
        for start in range(0, size, CHUNK_BYTES):
            hasher.update(self.read(start, min(start + CHUNK_BYTES, size)).data)
        digest = hasher.digest(PIECE_HASH_BYTES)
        if size > CHUNK_BYTES:
            remember(key, digest)
        return digest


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

    def has(self, piece: Piece) -> bool:
        """Whether it is on this machine already."""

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
