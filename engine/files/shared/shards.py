"""A safetensors model whose tensors come from this machine, else from members, else in whole shards."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from peerd.engine.files.checkpoint import WEIGHTS, SafetensorsCheckpoint
from peerd.engine.files.disk.freeing import make_room
from peerd.engine.files.disk.tenancy import use
from peerd.engine.files.pieces.piece import Location, WholeFile
from peerd.engine.files.pieces.shard import hash_shard
from peerd.engine.files.shards import files_of_span
from peerd.engine.files.shared.copies import after_members, copy_here
from peerd.engine.files.shared.file import SharedFile
from peerd.engine.files.shared.members import Members
from peerd.engine.files.shared.patience import patiently
from peerd.engine.files.weights import Header, Safetensors, read_header
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import missing_blocks


@dataclass(frozen=True)
class SharedSafetensors(SafetensorsCheckpoint):
    shared: dict[str, SharedFile] = field(default_factory=dict)  # by the names of the weight files
    _wanted: list[Blocks] = field(default_factory=list)  # those of the last `prefetch`

    @classmethod
    def around(cls, plain: SafetensorsCheckpoint, members: Members) -> "SharedSafetensors":
        made = cls(plain.info, plain.config, plain.files, plain.shards, plain.source)
        for file in plain.weight_files:
            whole = functools.partial(made._whole, file)
            made.shared[file] = SharedFile(plain.info.manifest.files[file], file, members, whole)
        return made

    @property
    def can_download(self) -> bool:
        return self.info.manifest.revision is not None

    def prefetch(self, blocks: Blocks, progress: OnProgress) -> None:
        """They are fetched at a file's first read, since with kept quantised weights there is none."""
        self._wanted[:] = [blocks]

    def weights(self, progress: OnProgress) -> Safetensors:
        @functools.cache
        def from_origin(file: str) -> Header:
            with after_members(self.info.manifest, file):
                return self.open_whole(file, progress)

        @functools.cache
        def open_file(file: str) -> Header:
            if self.shards:
                protect_span()
            return patiently(lambda: find(file), self.shared[file].members, self.info.manifest, progress)

        def find(file: str) -> Header:
            use(self.info.manifest.files[file])
            if self.source.has(file):
                return self.open_whole(file, progress)
            if copy := self._whole(file, progress):
                return read_header(copy.path)
            if (header := self.shared[file].header(_parse, progress)) is None:
                return from_origin(file)
            return msgspec.structs.replace(header, locate=functools.partial(locate, file))

        @functools.cache
        def wanted() -> set[str]:
            names = {name: name for name in files}
            spans = (files_of_span(names, blocks, self.info.blocks, tied=True) for blocks in self._wanted)
            return set[str]().union(*spans)

        def wanted_pieces(header: Header) -> list[Piece]:
            pieces = (header.piece(header.entries[name]) for name in wanted() & header.entries.keys())
            return [piece for piece in pieces if piece.size]

        @functools.cache
        def protect_span() -> None:
            for file in {files[name] for name in wanted()}:
                use(self.info.manifest.files[file])
                if header := self.shared[file].kept_header(_parse):
                    self.shared[file].store.use(wanted_pieces(header))

        @functools.cache
        def make_room_for_span() -> None:
            partial = filter(self._is_partial, sorted({files[name] for name in wanted()}))
            headers = ((self.shared[file], self.shared[file].header(_parse, progress)) for file in partial)
            if coming := sum(file.store.claim(wanted_pieces(header)) for file, header in headers if header):
                make_room(coming, f"this peer's part of {self.info.manifest.name}")

        @functools.cache
        def members_have_all(file: str) -> bool:
            make_room_for_span()
            return not self.shared[file].fetch(wanted_pieces(open_file(file)), progress)

        @functools.cache
        def locate(file: str, piece: Piece) -> Location:
            def attempt() -> Location:
                try:
                    return fetch(file, piece)
                except SetupError:
                    members_have_all.cache_clear()
                    raise

            return patiently(attempt, self.shared[file].members, self.info.manifest, progress)

        def fetch(file: str, piece: Piece) -> Location:
            for _ in range(2):  # The first may find it damaged.
                if not members_have_all(file) or self.shared[file].fetch([piece], progress):
                    break
                if location := self.shared[file].checked(piece):
                    return location
            whole = from_origin(file)
            return Location(whole.path, whole.stamp, piece.offset)

        files = self.shards or dict.fromkeys(open_file(WEIGHTS).entries, WEIGHTS)
        return Safetensors(self.config, files, open_file)

    def blocks_on_disk(self, *, tied: bool) -> list[Blocks]:
        total, partial = self.info.blocks, list(filter(self._is_partial, self.shared))
        if not partial:
            return [Blocks(0, total)]
        kept = {name: has for file in partial for name, has in self._kept_tensors(file).items()}
        files = self.shards or dict.fromkeys(kept, WEIGHTS)
        states = {name: "" if file not in partial or kept.get(name) else file for name, file in files.items()}
        singles = (Blocks(block, block + 1) for block in range(total))
        absent = (one for one in singles if files_of_span(states, one, total, tied=tied) != {""})
        return missing_blocks(absent, total)

    def _is_partial(self, file: str) -> bool:
        return not (self.source.has(file) or copy_here(self.info.manifest, self.info.manifest.files[file]))

    def _kept_tensors(self, file: str) -> Mapping[str, bool]:
        shared = self.shared[file]
        if (header := shared.kept_header(_parse)) is None:
            return {}
        pieces = {name: header.piece(entry) for name, entry in header.entries.items()}
        return {name: not piece.size or shared.store.has(piece) for name, piece in pieces.items()}

    def _whole(self, file: str, progress: OnProgress = lambda *_: None) -> WholeFile | None:
        sha256 = self.info.manifest.files[file]
        with suppress(SetupError, OSError):
            path: Path | None = self.source.fetch(file, progress) if self.source.has(file) else None
            if path := path or copy_here(self.info.manifest, sha256):
                found, whole = hash_shard(path, progress)
                return whole if found == sha256 else None
        return None


def _parse(location: Location, size: int, file_size: int) -> Header:
    return read_header(location.path, file_size)
