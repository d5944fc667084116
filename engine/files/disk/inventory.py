"""Lists by model the files that peerd itself has stored. Nothing else is ever listed, and so freed."""

import os
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from peerd.engine.files.disk.records import Download, ModelRecord, identity_of, model_key, records
from peerd.engine.files.disk.tenancy import cache_folder
from peerd.engine.files.memo import known_copy


class Item(NamedTuple):
    paths: tuple[Path, ...]  # its contents, then what goes with them
    size: int
    written: float
    key: str  # by which a peer uses it
    is_weights: bool  # else it is needed for as long as its model is open


@dataclass
class StoredModel:
    id: str  # its digest; for files of no known model, their hash or repository
    names: list[str]
    record: Path | None = None
    used: float = 0.0
    items: list[Item] = field(default_factory=list)
    other_bytes: int = 0  # of its weight files that others put on this machine

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    def in_use(self, keys: Container[str]) -> list[Item]:
        is_open = model_key(self.id) in keys
        return [item for item in self.items if item.key in keys or (is_open and not item.is_weights)]


def stored_models() -> list[StoredModel]:
    """The least recently used comes first. Two models may share an item."""
    cache, models = cache_folder(), []
    downloads = list(_downloads())
    by_hash: dict[str, list[Item]] = defaultdict(list)
    for folder in cache.glob("pieces/*"):
        by_hash[folder.name] += _pieces(folder)
    for folder in cache.glob("quantized/*"):
        by_hash[folder.name] += (
            _item(*each, f"{folder.name}/{each[0].parent.relative_to(folder)}") for each in _files(folder)
        )
    for folder in (*cache.glob("models/*/"), *cache.glob("tokenizers/*")):
        by_hash[folder.name] += (_item(*each, "", is_weights=False) for each in _files(folder))
    for path, record in records("models", ModelRecord):
        with suppress(FileNotFoundError):
            model = StoredModel(record.digest, list(reversed(record.names)), path, path.stat().st_mtime)
            hashes = dict.fromkeys([*record.weights, record.digest, record.text_folder])
            model.items = [item for each in hashes for item in by_hash.get(each, ())]
            model.items += [
                item._replace(is_weights=download.key in record.weights)
                for download, item in downloads
                if download.key in record.weights or record.names.get(download.repository) == download.commit
            ]
            own = {item.key for item in model.items}
            copies = filter(None, (known_copy(each) for each in record.weights if each not in own))
            model.other_bytes = sum(copy.stat().st_size for copy in copies)
            models.append(model)
    claimed = {item.paths for model in models for item in model.items}
    for download, item in downloads:
        by_hash[download.repository].append(item)
    for name, items in by_hash.items():
        if rest := [item for item in items if item.paths not in claimed]:
            names = [name] if any(download.repository == name for download, _ in downloads) else []
            models.append(StoredModel(name, names, None, max(item.written for item in rest), rest))
    return sorted(models, key=lambda model: model.used)


def _item(path: Path, status: os.stat_result, key: str, *, is_weights: bool = True) -> Item:
    return Item((path,), status.st_size, status.st_mtime, key, is_weights)


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """It follows no link, which would lead to someone else's files."""
    for parent, _, names in () if folder.is_symlink() else os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                yield (path := Path(parent, name)), path.lstat()


def _pieces(folder: Path) -> Iterator[Item]:
    for path, status in _files(folder):
        if "+" in path.name:
            key = f"{folder.name}/{path.stem}"
            yield _item(path, status, key, is_weights=not path.name.startswith("0+"))


def _downloads() -> Iterator[tuple[Download, Item]]:
    """Without those that another program has since replaced, or has linked to for a download of its own."""
    found = []
    for path, download in records("downloads", Download):
        link = Path(os.fsdecode(download.link))
        with suppress(OSError):
            if identity_of(status := link.stat()) == download.identity:
                found.append((path, download, link, status))
    own = {link for _, _, link, _ in found}
    roots = {folder.parent.parent for link in own for folder in link.parents if folder.name == "snapshots"}
    links = (path for root in roots for folder in root.glob("*/snapshots") for path, _ in _files(folder))
    wanted_by_others = {os.path.realpath(link) for link in links if link not in own}
    for path, download, link, status in found:
        if str(contents := link.resolve()) not in wanted_by_others:
            blob = Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link
            yield (
                download,
                Item((contents, blob, link, path), status.st_size, status.st_mtime, download.key, True),
            )
