"""The upkeep of the Hub's cache that huggingface_hub leaves undone."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from peerd.engine.files.memo import file_hash, try_to_write
from peerd.protocol.engine import OnProgress

_LOCK_SECONDS = 0.05


def cached(name: str, revision: str, file: str) -> Path | None:
    path = hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def blob_of(name: str, sha256: str) -> Path | None:
    with contextlib.suppress(ValueError):  # not a repository's name
        if os.path.isfile(path := _folder(name) / "blobs" / sha256):
            return path
    return None


def is_sha256(tag: str | None) -> bool:
    """Only small files are kept in plain git, where the tag is another kind of hash."""
    return bool(re.fullmatch("[0-9a-f]{64}", tag or ""))


def tag_of(path: Path) -> str:
    """A cached file links to a blob that is named by the Hub's tag for it."""
    return path.readlink().name if path.is_symlink() else ""


def key_of(path: Path) -> str:
    """By which a peer uses a cached file."""
    return tag_of(path) or hashlib.sha256(os.fsencode(path)).hexdigest()


def is_intact(path: Path, sha256: str | None, progress: OnProgress) -> bool:
    """Whether it has the given hash or its tag's. With neither to go by, it passes."""
    tag = tag_of(path)
    if file_hash(path, progress) in (sha256, tag):
        return True
    if re.fullmatch("[0-9a-f]{40}", tag):  # Git's hash, or on some mirrors the plain SHA-1
        return any(_sha1(prefix, path) == tag for prefix in (b"blob %d\0" % path.stat().st_size, b""))
    return not (sha256 or is_sha256(tag))


def _sha1(prefix: bytes, path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(prefix, usedforsecurity=False)).hexdigest()


def discard(path: Path) -> None:
    """The contents too, or the library would link to them again."""
    for each in (path.resolve(), path):
        each.unlink(missing_ok=True)


def name_commit(name: str, revision: str, commit: str) -> None:
    """Lets other programs find by a branch or tag what was downloaded by its commit."""
    if revision != commit:
        try_to_write(_folder(name) / "refs" / revision, commit.encode())


def commit_named(name: str, revision: str) -> str | None:
    try:
        return (_folder(name) / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None


def snapshot_of(name: str, revision: str) -> Path:
    """The folder of what is cached of that revision, which need not exist."""
    return _folder(name) / "snapshots" / (commit_named(name, revision) or revision)


def remove_abandoned_downloads(name: str) -> None:
    """The library never returns to the partial file of a killed process. A live one holds its lock."""
    folder = _folder(name)
    for partial in folder.glob("blobs/*.incomplete"):
        lock = folder.parent / ".locks" / folder.name / f"{partial.name.partition('.')[0]}.lock"
        with contextlib.suppress(OSError), WeakFileLock(lock, timeout=_LOCK_SECONDS):
            partial.unlink()


def _folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=name, repo_type="model")
