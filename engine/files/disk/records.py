"""Notes which models were opened here, and which files of the Hub's cache are peerd's own downloads."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from peerd.engine.files.disk.tenancy import cache_folder, release, use
from peerd.engine.files.memo import try_to_write
from peerd.protocol.model import Manifest

T = TypeVar("T")


class ModelRecord(msgspec.Struct, frozen=True):
    """Its file's time is when the model was last used."""

    version: Literal[1]
    digest: str
    names: dict[str, str | None]  # each with its revision, the latest last
    weights: list[str]  # the SHA-256 of each weight file
    text_folder: str  # the name of the one that holds its tokenizer


class Download(msgspec.Struct, frozen=True):
    version: Literal[1]
    repository: str
    commit: str
    key: str  # the Hub's tag for it, which for a weight file is its SHA-256
    link: bytes  # its path in the snapshot
    identity: tuple[int, int, int]


def identity_of(status: os.stat_result) -> tuple[int, int, int]:
    """A file that another program has put in its place has another."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def model_key(digest: str) -> str:
    return f"model {digest}"


def small_files_folder(manifest: Manifest) -> Path:
    use(model_key(manifest.digest))
    return cache_folder() / "models" / manifest.digest


def note_model(manifest: Manifest, text_folder: Path) -> None:
    use(model_key(manifest.digest))
    path = _record_path(manifest)
    names = dict(earlier.names) if (earlier := _read(path, ModelRecord)) else {}
    names.pop(manifest.name, None)
    names[manifest.name] = manifest.revision
    record = ModelRecord(1, manifest.digest, names, _weights(manifest), text_folder.name)
    with suppress(UnicodeError):
        try_to_write(path, msgspec.json.encode(record))


def note_unloaded(manifest: Manifest) -> None:
    """Its weights were used until now, and may be freed from now on."""
    with suppress(OSError):
        os.utime(_record_path(manifest))
    release((manifest.digest, *_weights(manifest)))


def note_download(repository: str, commit: str, key: str, link: Path) -> None:
    encoded = os.fsencode(link.absolute())
    record = Download(1, repository, commit, key, encoded, identity_of(link.stat()))
    name = f"{hashlib.sha256(encoded).hexdigest()}.json"
    try_to_write(cache_folder() / "downloads" / name, msgspec.json.encode(record))


def records(folder: str, kind: type[T]) -> Iterator[tuple[Path, T]]:
    for path in sorted((cache_folder() / folder).glob("*.json")):
        if (record := _read(path, kind)) is not None:
            yield path, record


def _weights(manifest: Manifest) -> list[str]:
    return [sha256 for file, sha256 in manifest.files.items() if file.endswith((".gguf", ".safetensors"))]


def _record_path(manifest: Manifest) -> Path:
    return cache_folder() / "models" / f"{manifest.digest}.json"


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None
