"""Where a checkpoint's files come from."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from peerd.engine.facts import file_hash
from peerd.engine.weights import read_header
from peerd.protocol.engine import Progress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def revision(self) -> str | None: ...

    @property
    def files(self) -> Collection[str]: ...

    def fetch(self, file: str, progress: Progress) -> Path:
        """The file on this machine, downloaded if need be."""

    def weights_hash(self, file: str, progress: Progress) -> str:
        """A weight file's SHA-256, without downloading it."""


class Folder:
    """A model on disk. A joiner's folder may lack the shards of other peers, whose hashes the swarm gives."""

    def __init__(self, path: Path, name: str, revision: str | None, expected: Manifest | None) -> None:
        self.name = name
        self.revision = revision
        self.files = frozenset(file for file in os.listdir(path) if (path / file).is_file())
        self._path = path
        self._swarm_hashes = expected.files if expected else {}

    def fetch(self, file: str, progress: Progress) -> Path:
        if file not in self.files:
            raise SetupError(f"{self._path} lacks {file}. Copy or download that file into the folder.")
        return self._path / file

    def weights_hash(self, file: str, progress: Progress) -> str:
        if file not in self.files and file in self._swarm_hashes:
            return self._swarm_hashes[file]
        path = self.fetch(file, progress)
        read_header(path)  # A file that is cut short must not pass for another model.
        return file_hash(path, progress)
