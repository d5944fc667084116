"""GGUF files on this machine, read in place."""

import re
from collections.abc import Collection
from pathlib import Path

from peerd.engine.files.gguf.header import Header, read_header
from peerd.engine.files.gguf.sources.file_names import models_among, parts_of
from peerd.engine.files.gguf.sources.part import Found, Identity
from peerd.engine.files.gguf.storage import quoted
from peerd.engine.files.memo import hash_and_show, note_copy, recall, remember
from peerd.engine.files.pieces.piece import Location, PieceHasher, WholeFile
from peerd.engine.files.stamps import changed, take_stamp
from peerd.engine.files.weights import damaged, readable
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece


def find_file(path: Path) -> Found:
    """From any of its parts. A link keeps its own name, since its target's may be only a hash."""
    folder = path.parent.resolve()
    paths = [folder / name for name in parts_of(path.name)]
    for number, each in enumerate(paths, 1):
        if not each.is_file():
            raise SetupError(
                f"{folder} lacks {each.name}, part {number} of {len(paths)}. Copy or download it there."
            )
    name = re.sub("[\ud800-\udfff]", "?", str(paths[0]))  # It travels as UTF-8.
    return Found(name, [LocalPart(each) for each in paths])


def find_in_folder(folder: Path, files: Collection[str]) -> Found:
    first, *others = models_among(files, str(folder))
    if others:
        names = ", ".join(model.files[0] for model in (first, *others))
        raise SetupError(f"{folder} holds several models: {names}. Give the path of one.")
    return find_file(folder / first.files[0])


class LocalPart:
    header: Header

    def __init__(self, path: Path, stated_sha256: str | None = None) -> None:
        self._path = path
        self.stated_sha256 = stated_sha256
        self._hashes: dict[Piece, bytes] = {}
        self._read_whole = False

    def open(self, progress: OnProgress) -> None:
        with readable():
            self._stamp = take_stamp(self._path)
        read = Location(self._path, self._stamp, 0).read
        self.header = read_header(lambda *bounds: read(*bounds).tobytes(), self._stamp.size, str(self._path))

    def identify(self, swarms: Identity | None, progress: OnProgress) -> Identity | None:
        """Reads the whole file, once, unless the swarm has the hashes of its pieces."""
        key = f"identity {self._path.resolve()} {tuple(self._stamp)}"
        identity = recall(key, Identity)
        if identity is None and swarms and swarms.denies(self.header):
            return None
        if identity is None and swarms and (hashes := swarms.hashes(self.header)):
            self._hashes = hashes
            return swarms
        if identity is None:
            remember(key, identity := self._hash_whole(progress))
        if self.stated_sha256 not in (None, identity.sha256):
            raise damaged(self._path, "does not have the hash that it was published with")
        self._hashes, self._read_whole = identity.hashes(self.header), True
        note_copy(identity.sha256, self._path)
        return identity

    def whole(self) -> WholeFile:
        return WholeFile(self._path, self._hashes)

    def has(self, piece: Piece) -> bool:
        return True

    def claim(self, pieces: Collection[Piece]) -> int:
        return 0

    def fetch(self, pieces: Collection[Piece], progress: OnProgress) -> None:
        pass

    def locate(self, piece: Piece, progress: OnProgress) -> Location:
        with readable():
            location = Location(self._path, take_stamp(self._path), piece.offset)
        as_hashed = self._read_whole and location.stamp == self._stamp
        if as_hashed or location.hash(piece.size) == self._hashes[piece]:
            return location
        if location.stamp != self._stamp:
            raise changed(self._path)
        tensor = next(name for name, each in self.header.tensors.items() if piece == (each.offset, each.size))
        raise SetupError(
            f"{self._path} is damaged, or is another model than the swarm's: its {quoted(tensor)} does not "
            "have the hash that the swarm gives it. Use an exact copy, or add --new-swarm to start another."
        )

    def _hash_whole(self, progress: OnProgress) -> Identity:
        pieces = PieceHasher(self.header.pieces)
        with readable():
            sha256 = hash_and_show(self._path, self._stamp, pieces.update, progress)
        return Identity(sha256, b"".join(pieces.hashes))
