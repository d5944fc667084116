"""The pieces of one file that were fetched, each in a file of its own: its bytes, then their hash."""

import contextlib
import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from blake3 import blake3
from humanfriendly import format_size

from peerd.engine.files.disk import tenancy
from peerd.engine.files.disk.freeing import make_room
from peerd.engine.files.memo import recall, remember
from peerd.engine.files.notices import notices
from peerd.engine.files.pieces.piece import CHUNK_BYTES, Location
from peerd.engine.files.pieces.workers import POLL_SECONDS
from peerd.engine.files.stamps import take_stamp
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import PIECE_HASH_BYTES

_CHECKING_SECONDS = 2.0  # for one offer


class PieceStore:
    """Any number of peers may use its folder at once. It is named by the whole file's hash."""

    def __init__(self, sha256: str, what: str) -> None:
        self._folder = tenancy.cache_folder() / "pieces" / sha256
        self.sha256 = sha256
        self._what = what

    @property
    def file_size(self) -> int:
        """0 if it is not known."""
        return recall(f"size {self.sha256}", int) or 0

    @file_size.setter
    def file_size(self, size: int) -> None:
        if size != self.file_size:
            remember(f"size {self.sha256}", size)

    def use(self, pieces: Iterable[Piece]) -> None:
        tenancy.use(*(f"{self.sha256}/{piece.offset}+{piece.size}" for piece in pieces))

    def claim(self, pieces: Collection[Piece]) -> int:
        """Like `use`. Returns how many of their bytes are still to come."""
        self.use(pieces)
        return sum(piece.size - self.begun(piece) for piece in set(pieces) if not self.has(piece))

    def pieces(self) -> list[Piece]:
        names = (re.fullmatch(r"([0-9]+)\+([0-9]+)", path.name) for path in self._folder.glob("*+*"))
        return sorted(Piece(int(name[1]), int(name[2])) for name in names if name)

    def hashes(self) -> dict[Piece, bytes]:
        """Of the sound pieces. Checks are remembered, so the next call does those that had no time."""
        hashes, deadline = {}, time.monotonic() + _CHECKING_SECONDS
        for piece in self.pieces():
            if time.monotonic() < deadline and not self.checked(piece, None):
                continue
            with contextlib.suppress(OSError), self.path(piece).open("rb", buffering=0) as file:
                if len(digest := os.pread(file.fileno(), PIECE_HASH_BYTES, piece.size)) == PIECE_HASH_BYTES:
                    hashes[piece] = digest
        return hashes

    def has(self, piece: Piece) -> bool:
        return os.path.isfile(self.path(piece))

    def header(self) -> Piece | None:
        """Its size is known only once it has been read."""
        sizes = (path.name.removeprefix("0+") for path in self._folder.glob("0+*"))
        return next((Piece(0, int(size)) for size in sizes if size.isdecimal()), None)

    def checked(self, piece: Piece, expected: bytes | None) -> Location | None:
        """Without an `expected` hash, it must have the one that it arrived with. A damaged one is deleted."""
        if not self.has(piece):
            return None
        with contextlib.suppress(OSError, SetupError):
            location = Location(self.path(piece), take_stamp(self.path(piece)), 0)
            arrived_with = location.read(piece.size, piece.size + PIECE_HASH_BYTES).tobytes()
            if location.hash(piece.size) == (expected or arrived_with):
                return location
        notices().warning("a file is damaged, so it is fetched again", file=str(self.path(piece)))
        self.discard(piece)
        return None

    def discard(self, piece: Piece) -> None:
        with self._saving():
            self.path(piece).unlink(missing_ok=True)

    def keep(self, piece: Piece, chunks: Iterable[bytes], expected: bytes | None) -> bool:
        """Keeps nothing, and returns False, if it does not have the `expected` hash."""
        draft, hasher = self._folder / f"{uuid.uuid4().hex}.draft", blake3()
        with self._saving():
            try:
                with draft.open("wb") as file:
                    for chunk in chunks:
                        hasher.update(chunk)
                        file.write(chunk)
                    file.write(digest := hasher.digest(PIECE_HASH_BYTES))
                if sound := expected in (None, digest):
                    self.path(piece).with_suffix(".begun").unlink(missing_ok=True)
                    draft.replace(self.path(piece))  # Without fsync: what a power cut spoils fails its hash.
                return sound
            finally:
                draft.unlink(missing_ok=True)

    def begun(self, piece: Piece) -> int:
        """How many of its bytes an earlier `finish` got."""
        try:
            return min(self.path(piece).with_suffix(".begun").stat().st_size, piece.size)
        except OSError:
            return 0

    def finish(self, piece: Piece, begun: int, chunks: Iterator[bytes], expected: bytes) -> bool:
        """Like `keep`, but takes only the rest of the piece from `chunks`, and resumes after they raise."""
        draft, hasher = self.path(piece).with_suffix(".begun"), blake3()
        with self._saving():
            with draft.open("a+b") as file:
                file.truncate(begun)
                file.seek(0)
                while chunk := file.read(CHUNK_BYTES):
                    hasher.update(chunk)
                while begun < piece.size:
                    hasher.update(chunk := next(chunks))
                    begun += file.write(chunk)
                file.write(expected)
            if sound := hasher.digest(PIECE_HASH_BYTES) == expected:
                draft.replace(self.path(piece))
            else:
                draft.unlink()
        return sound

    def check_room(self, size: int) -> None:
        make_room(size, f"this peer's part of {self._what}")
        if size > (free := shutil.disk_usage(self._folder).free):
            raise self._no_room(f"it needs {format_size(size)}, and {format_size(free)} is free")

    @contextlib.contextmanager
    def downloading(self, progress: OnProgress) -> Iterator[None]:
        """One peer at a time, so that those on one machine fetch nothing twice."""
        with self._saving():
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = (self._folder / "lock").open("a")
        with lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    progress("Waiting for another peer's download", 0, 0)
                    time.sleep(POLL_SECONDS)
                except OSError:  # a file system without locks
                    break
            with self._saving():
                for draft in self._folder.glob("*.draft"):  # of a peer that was killed
                    draft.unlink(missing_ok=True)
            yield

    def path(self, piece: Piece) -> Path:
        return self._folder / f"{piece.offset}+{piece.size}"

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:  # raised by `progress`
                raise
            raise self._no_room(str(error.strerror)) from error

    def _no_room(self, reason: str) -> SetupError:
        return SetupError(
            f"Cannot save this peer's part of {self._what} in {self._folder.parent}: {reason}. "
            "Make room on that disk and start again, or set XDG_CACHE_HOME to a folder on another."
        )
