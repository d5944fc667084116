"""Facts that are slow to learn again, kept in the user's cache folder. Losing one costs only time."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from peerd.protocol.engine import Progress

T = TypeVar("T")

HASH_CHUNK_BYTES = 8 << 20


def recall(key: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(_path(key).read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def remember(key: str, value: object) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(value))
        draft.replace(path)


def file_hash(path: Path, progress: Progress) -> str:
    """A large file's SHA-256, trusted from last time while its size and time of change stand."""
    status = path.stat()
    key = _hash_key(path)
    if known := recall(key, str):
        return known
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(HASH_CHUNK_BYTES):
            digest.update(chunk)
            progress(f"Checking {path.name}", file.tell(), status.st_size)
    remember(key, digest.hexdigest())
    return digest.hexdigest()


def remember_hash(path: Path, digest: str) -> None:
    remember(_hash_key(path), digest)


def _hash_key(path: Path) -> str:
    status = path.stat()
    # Archives and images can set any mtime, and a fine-tune has its base's size. Nothing can set ctime.
    return f"sha256 {path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _path(key: str) -> Path:
    return platformdirs.user_cache_path("peerd") / "facts" / hashlib.sha256(os.fsencode(key)).hexdigest()
