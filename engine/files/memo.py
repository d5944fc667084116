"""Results that are slow to work out again, kept in the user's cache folder. Losing one costs only time."""

import contextlib
import hashlib
import os
import uuid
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


def try_to_write(path: Path, data: bytes) -> None:
    """All or nothing, and nothing if the disk is full or read-only."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def file_hash(path: Path, progress: OnProgress) -> str:
    """A file's SHA-256, trusted from last time while its size and time of change stand."""
    stamp = take_stamp(path)
    key = f"sha256 {path.resolve()} {stamp.size} {stamp.mtime_ns} {stamp.ctime_ns}"
    if known := recall(key, str):
        return known
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(HASH_CHUNK_BYTES):
            digest.update(chunk)
            progress(f"Checking {path.name}", file.tell(), stamp.size)
        if Stamp.of(os.fstat(file.fileno())) != stamp:
            raise changed(path)
    remember(key, digest.hexdigest())
    return digest.hexdigest()


def _path(key: str) -> Path:
    return platformdirs.user_cache_path("peerd") / "facts" / hashlib.sha256(os.fsencode(key)).hexdigest()
