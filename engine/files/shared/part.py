"""A GGUF file whose pieces come from this machine, else from members, else from where its name leads."""

import threading
from collections.abc import Callable, Collection
from pathlib import Path

from peerd.engine.files.disk.tenancy import use
from peerd.engine.files.gguf.header import Header, read_header
from peerd.engine.files.gguf.sources.local import LocalPart
from peerd.engine.files.gguf.sources.part import Identity, Part
from peerd.engine.files.notices import notices
from peerd.engine.files.pieces.piece import Location, WholeFile
from peerd.engine.files.shared.copies import after_members, copy_here
from peerd.engine.files.shared.file import SharedFile
from peerd.engine.files.shared.members import Members
from peerd.engine.files.shared.patience import patiently
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import PIECE_HASH_BYTES, Manifest


class SharedPart:
    header: Header

    def __init__(
        self, manifest: Manifest, file: str, members: Members, find_origin: Callable[[OnProgress], Part]
    ) -> None:
        self.stated_sha256 = manifest.files[file]
        name = manifest.name.rpartition("/")[2] + (f" ({file})" if len(manifest.files) > 1 else "")
        self.file = SharedFile(self.stated_sha256, name, members, self.whole)
        self._manifest = manifest
        self._identity = Identity(self.stated_sha256, manifest.pieces.get(file, b""))
        self._find_origin = find_origin
        self._origin: Part | None = None  # once open
        self._copy: LocalPart | None = None
        self._passed_over: set[Path] = set()
        self._looking = threading.Lock()

    @classmethod
    def around(cls, origin: Part, manifest: Manifest, file: str, members: Members) -> "SharedPart":
        """For a part that is open already."""
        part = cls(manifest, file, members, lambda _: origin)
        part._origin, part.header = origin, origin.header
        part.file.vouch_for(part._identity.hashes(part.header))
        return part

    def open(self, progress: OnProgress) -> None:
        patiently(lambda: self._open(progress), self.file.members, self._manifest, progress)

    def _open(self, progress: OnProgress) -> None:
        def parse(location: Location, size: int, file_size: int) -> Header:
            kept = location.read(0, size)
            return read_header(lambda start, end: kept[start:end].tobytes(), file_size, self.file.name)

        if copy := self._whole_part(progress):
            self.header = copy.header
        elif header := self.file.header(parse, progress, self._identity.pieces[:PIECE_HASH_BYTES]):
            self.header = header
        else:
            with after_members(self._manifest, "it"):
                self.header = self._open_origin(progress).header

    def identify(self, swarms: Identity | None, progress: OnProgress) -> Identity:
        self.file.vouch_for(self._identity.hashes(self.header))
        return self._identity

    def whole(self) -> WholeFile | None:
        part = self._whole_part(lambda *_: None)
        return part.whole() if part else None

    def has(self, piece: Piece) -> bool:
        return self._known_whole() is not None or self.file.store.has(piece)

    def claim(self, pieces: Collection[Piece]) -> int:
        use(self.stated_sha256)
        is_whole = self._known_whole() or copy_here(self._manifest, self.stated_sha256)
        return 0 if is_whole else self.file.store.claim(pieces)

    def fetch(self, pieces: Collection[Piece], progress: OnProgress) -> None:
        patiently(lambda: self._fetch(pieces, progress), self.file.members, self._manifest, progress)

    def _fetch(self, pieces: Collection[Piece], progress: OnProgress) -> None:
        use(self.stated_sha256)
        if not self._whole_part(progress) and (lacking := self.file.fetch(pieces, progress)):
            with after_members(self._manifest, "all that this one needs"):
                self._open_origin(progress).fetch(lacking, progress)

    def locate(self, piece: Piece, progress: OnProgress) -> Location:
        """The first round may find a damaged copy, and the second a damaged piece."""
        for _ in range(3):
            self.fetch([piece], progress)
            if whole := self._known_whole():
                try:
                    return whole.locate(piece, progress)
                except SetupError as error:
                    if whole is self._origin:
                        raise
                    notices().warning("a copy of the model cannot be used", reason=str(error))
                    self._copy = None
            elif location := self.file.checked(piece):
                return location
        raise SetupError(f"A piece of {self.file.name} keeps arriving damaged. Check this machine's disk.")

    def _known_whole(self) -> Part | None:
        if self._origin and self._origin.whole():
            return self._origin
        if (copy := self._copy) and not copy.whole().path.exists():  # It was freed, and may come again.
            self._passed_over.discard(copy.whole().path)
            self._copy = None
        return self._copy

    def _whole_part(self, progress: OnProgress) -> Part | None:
        """A copy may come at any time, as by `swarmctl pull`."""
        with self._looking:
            path = None if self._known_whole() else copy_here(self._manifest, self.stated_sha256)
            if path and path not in self._passed_over:
                copy = LocalPart(path, self.stated_sha256)
                try:
                    copy.open(progress)
                    if identity := copy.identify(self._identity, progress):
                        self._copy, self._identity = copy, identity
                except SetupError as error:
                    notices().warning("a copy of the model cannot be used", reason=str(error))
                self._passed_over.add(path)
        return self._known_whole()

    def _open_origin(self, progress: OnProgress) -> Part:
        if self._origin is None:
            origin = self._find_origin(progress)
            origin.open(progress)
            identity = origin.identify(self._identity, progress)
            if identity is None or identity.sha256 != self.stated_sha256:
                raise SetupError(f"{self._manifest.name} here is another model than the swarm's.")
            self._origin, self._identity = origin, identity
        return self._origin
