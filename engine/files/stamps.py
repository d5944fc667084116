"""Tells whether a file is still the one that was checked."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from peerd.protocol.errors import SetupError

CLOCK_TICK_SECONDS = 0.01  # Writes this close together may get the same time from the kernel.


class Stamp(NamedTuple):
    """Archives and images can set any mtime, and a fine-tune has its base's size. Nothing can set ctime."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def take_stamp(path: Path) -> Stamp:
    """To be called before reading. Any write after it returns changes the file's stamp."""
    status = path.stat()
    if abs(time.time() - status.st_ctime) < CLOCK_TICK_SECONDS:
        time.sleep(CLOCK_TICK_SECONDS)
    return Stamp.of(status)


def changed(path: Path) -> SetupError:
    return SetupError(f"{path} has changed while it was in use. Start again once nothing writes to it.")


class HashedFiles(Mapping[str, Path]):
    """Small files by name. A tokenizer is read long after it was hashed, so each look-up checks them all."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths = paths
        self._stamps = {file: take_stamp(path) for file, path in paths.items()}
        self.hashes = {file: _sha256(path) for file, path in paths.items()}

    def __getitem__(self, file: str) -> Path:
        for each, path in self._paths.items():
            try:
                if Stamp.of(path.stat()) != self._stamps[each] and _sha256(path) != self.hashes[each]:
                    raise changed(path)
            except FileNotFoundError:
                raise changed(path) from None
        return self._paths[file]

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
