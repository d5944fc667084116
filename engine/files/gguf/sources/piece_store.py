"""The pieces of one file that were fetched, each in a file of its own: its bytes, then their hash."""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs
from blake3 import blake3
from humanfriendly import format_size

from peerd.engine.files.gguf.header import Piece
from peerd.engine.files.gguf.sources.part import Location
from peerd.engine.files.gguf.sources.workers import POLL_SECONDS
from peerd.engine.files.notices import notices
from peerd.engine.files.stamps import take_stamp
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import PIECE_HASH_BYTES


class PieceStore:
    """Any number of peers may use its folder at once. It is named by the whole file's hash."""

    def __init__(self, sha256: str, what: str) -> None:
        self._folder = platformdirs.user_cache_path("peerd") / "pieces" / sha256
        self._what = what

    def has(self, piece: Piece) -> bool:
        return os.path.isfile(self._path(piece))

    def header(self) -> Piece | None:
        """Its size is known only once it has been read."""
        sizes = (path.name.removeprefix("0+") for path in self._folder.glob("0+*"))
        return next((Piece(0, int(size)) for size in sizes if size.isdecimal()), None)

    def checked(self, piece: Piece, expected: bytes | None) -> Location | None:
        """Without an `expected` hash, it must have the one that it arrived with. A damaged one is deleted."""
        if not self.has(piece):
            return None
        with contextlib.suppress(OSError, SetupError):
            location = Location(self._path(piece), take_stamp(self._path(piece)), 0)
            arrived_with = location.read(piece.size, piece.size + PIECE_HASH_BYTES).tobytes()
            if location.hash(piece.size) == (expected or arrived_with):
                return location
        notices().warning("a file is damaged, so it is fetched again", file=str(self._path(piece)))
        self.discard(piece)
        return None

    def discard(self, piece: Piece) -> None:
        with self._saving():
            self._path(piece).unlink(missing_ok=True)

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
                    draft.replace(self._path(piece))  # Without fsync: what a power cut spoils fails its hash.
                return sound
            finally:
                draft.unlink(missing_ok=True)

    def check_room(self, size: int) -> None:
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

    def _path(self, piece: Piece) -> Path:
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
