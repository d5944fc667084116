"""Results that are slow to work out again, kept in the user's cache folder. Losing one costs only time."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from peerd.engine.files.stamps import Stamp, changed, take_stamp
from peerd.protocol.engine import OnProgress

T = TypeVar("T")

HASH_CHUNK_BYTES = 8 << 20


def recall(key: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(_path(key).read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def remember(key: str, value: object) -> None:
    try_to_write(_path(key), msgspec.json.encode(value))


def try_to_write(path: Path, data: bytes) -> bool:
    """All or nothing, and nothing if the disk is full or read-only."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return True
    return False


def file_hash(path: Path, progress: OnProgress) -> str:
    """A file's SHA-256, trusted from last time while its size and time of change stand."""
    stamp = take_stamp(path)
    return recall(_hash_key(path, stamp), str) or hash_and_show(path, stamp, lambda _: None, progress)


def hash_and_show(path: Path, stamp: Stamp, show: Callable[[bytes], None], progress: OnProgress) -> str:
    """Reads the file once. Its SHA-256, which is slow, is worked out while `show` sees the same bytes."""
    digest = hashlib.sha256()
    with path.open("rb") as file, ThreadPoolExecutor(1, "peerd-hash") as hasher:
        chunk = file.read(HASH_CHUNK_BYTES)
        while chunk:
            hashing = hasher.submit(digest.update, chunk)
            show(chunk)
            progress(f"Checking {path.name}", file.tell(), stamp.size)
            chunk = file.read(HASH_CHUNK_BYTES)
            hashing.result()
        if Stamp.of(os.fstat(file.fileno())) != stamp:
            raise changed(path)
    remember(_hash_key(path, stamp), digest.hexdigest())
    return digest.hexdigest()


def note_copy(sha256: str, path: Path) -> None:
    """Of a weight file that was hashed whole."""
    with contextlib.suppress(OSError):
        copy = os.fsencode(path.absolute()), Stamp.of(path.stat())
        if recall(f"copy {sha256}", tuple[bytes, Stamp]) != copy:
            remember(f"copy {sha256}", copy)


def known_copy(sha256: str) -> Path | None:
    if copy := recall(f"copy {sha256}", tuple[bytes, Stamp]):
        with contextlib.suppress(OSError):
            if Stamp.of((path := Path(os.fsdecode(copy[0]))).stat()) == copy[1]:
                return path
    return None


def _hash_key(path: Path, stamp: Stamp) -> str:
    return f"sha256 {path.resolve()} {stamp.size} {stamp.mtime_ns} {stamp.ctime_ns}"


def _path(key: str) -> Path:
    return platformdirs.user_cache_path("peerd") / "facts" / hashlib.sha256(os.fsencode(key)).hexdigest()
