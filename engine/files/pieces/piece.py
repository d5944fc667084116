"""Where a piece lies on this machine, and its hash."""

import os
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from peerd.engine.files.memo import recall, remember
from peerd.engine.files.stamps import Stamp, changed
from peerd.engine.files.weights import readable
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import PIECE_HASH_BYTES

CHUNK_BYTES = 1 << 20  # still in the processor's cache when it is hashed


class WholeFile(NamedTuple):
    path: Path
    hashes: Mapping[Piece, bytes]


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


class PieceHasher:
    """Takes a whole file, in order."""

    def __init__(self, pieces: Collection[Piece]) -> None:
        self._pieces, self._hasher, self._at = deque(pieces), blake3(), 0
        self.hashes: list[bytes] = []

    def update(self, chunk: bytes) -> None:
        start, self._at = self._at, self._at + len(chunk)
        while self._pieces and (piece := self._pieces[0]).offset < self._at:
            self._hasher.update(memoryview(chunk)[max(piece.offset - start, 0) : piece.end - start])
            if piece.end > self._at:
                return
            self.hashes.append(self._hasher.digest(PIECE_HASH_BYTES))
            self._hasher.reset()
            self._pieces.popleft()
