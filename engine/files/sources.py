"""Where a checkpoint's files come from."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from peerd.engine.files.pieces.shard import hash_shard
from peerd.engine.files.weights import read_header
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import REVISION, Manifest

CHECKSUMS = "SHA256SUMS"
NAMED_TEMPLATES = {name: f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")}

_CHECKSUM_LINE = re.compile(r"^([0-9a-f]{64}) [ *](?:\./)?(.+?)\r?$", re.MULTILINE)
_LFS_POINTER = re.compile(rb"version \S+\r?\noid sha256:([0-9a-f]{64})\r?\nsize ([0-9]+)\r?\n")
_POINTER_BYTES = 1024


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def revision(self) -> str | None: ...

    @property
    def files(self) -> Collection[str]: ...

    @property
    def original(self) -> str | None:
        """The model that this one was made from, if it says so."""

    def has(self, file: str) -> bool:
        """Whether the file is on this machine already."""

    def fetch(self, file: str, progress: OnProgress) -> Path:
        """The file on this machine, downloaded if need be."""

    def weights_hash(self, file: str, progress: OnProgress) -> str:
        """A weight file's SHA-256, without downloading it."""

    def sizes(self, files: Collection[str], progress: OnProgress) -> dict[str, int]:
        """In bytes, for those of `files` whose size can be learnt without downloading them."""


def check_revision(name: str, revision: str) -> None:
    if not re.fullmatch(REVISION, revision):
        raise SetupError(f"{revision!r} is not a revision of {name}. Give one branch, tag or commit.")


class Folder:
    """A model on disk. It may lack the shards of other peers, if something else gives their hashes.

    A wrong hash cannot mix weights: it only makes the peer that holds the shard refuse it.
    """

    original = None

    def __init__(self, path: Path, name: str, revision: str | None, expected: Manifest | None) -> None:
        self.name = name
        self.revision = revision
        self.files = frozenset(
            file for file in (*os.listdir(path), *NAMED_TEMPLATES.values()) if (path / file).is_file()
        )
        self._path = path
        self._swarm_hashes = expected.files if expected else {}

    def has(self, file: str) -> bool:
        return file in self.files and not self._pointer(file)

    def fetch(self, file: str, progress: OnProgress) -> Path:
        if file not in self.files:
            raise SetupError(f"{self._path} lacks {file}. Copy or download that file into the folder.")
        return self._path / file

    def weights_hash(self, file: str, progress: OnProgress) -> str:
        try:
            path = self.fetch(file, progress)
            read_header(path)  # A file that is cut short must not pass for another model.
        except SetupError as error:
            if stated := self._stated_hash(file):
                return stated  # The fault is reported if this peer turns out to need the file.
            if file in self.files:
                raise
            raise SetupError(
                f"{error} If another peer is to hold it, this one needs only its hash: join a running swarm "
                f"with --join, or run `sha256sum *.safetensors > {CHECKSUMS}` in a complete copy and copy "
                f"{CHECKSUMS} here."
            ) from None
        return hash_shard(path, progress)[0]

    def sizes(self, files: Collection[str], progress: OnProgress) -> dict[str, int]:
        return {
            file: int(pointer[2]) if (pointer := self._pointer(file)) else (self._path / file).stat().st_size
            for file in files
            if file in self.files
        }

    def _stated_hash(self, file: str) -> str | None:
        if pointer := self._pointer(file):
            return pointer[1].decode()
        if file in self._swarm_hashes:
            return self._swarm_hashes[file]
        listing = (
            (self._path / CHECKSUMS).read_text("utf-8-sig", "replace") if CHECKSUMS in self.files else ""
        )
        return {name: digest for digest, name in _CHECKSUM_LINE.findall(listing)}.get(file)

    def _pointer(self, file: str) -> re.Match[bytes] | None:
        """What a Git clone holds in place of a large file that it has not pulled."""
        if file not in self.files:
            return None
        with (self._path / file).open("rb") as stream:
            return _LFS_POINTER.match(stream.read(_POINTER_BYTES))
