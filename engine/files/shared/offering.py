"""What this machine can give of a file of its open models."""

import bisect
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.shared.file import SharedFile
from peerd.engine.files.shared.opening import shared_files
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import MemberLost, Piece, Stock


class Offered(NamedTuple):
    """It is sent unchecked, since the receiver checks it."""

    stock: Stock
    paths: Mapping[Piece, Path]  # the files that hold its ranges

    @contextmanager
    def reading(self) -> Iterator[Callable[[int, int], bytes]]:
        """Gives `read(offset, length)`."""
        ranges = sorted(self.paths)

        @functools.lru_cache(1)
        def descriptor(held: Piece) -> int:
            last.close()
            return last.enter_context(self.paths[held].open("rb", buffering=0)).fileno()

        def read(offset: int, length: int) -> bytes:
            held = ranges[bisect.bisect(ranges, offset, key=lambda each: each.offset) - 1]
            if not held.offset <= offset <= held.end - length:
                raise MemberLost("it asked for what was not offered")
            return os.pread(descriptor(held), length, offset - held.offset)

        with ExitStack() as last:
            yield read


def offered(checkpoints: Iterable[Checkpoint], sha256: str) -> Offered | None:
    for checkpoint in checkpoints:
        with suppress(SetupError, OSError):
            for file in shared_files(checkpoint):
                if file.store.sha256 == sha256 and (weights := _weights(file)):
                    return weights
            for name, digest in checkpoint.info.manifest.all_files.items():
                if digest == sha256 and name in checkpoint.files:
                    return _whole(checkpoint.files[name], {})
    return None


def _weights(file: SharedFile) -> Offered | None:
    if whole := file.whole():
        return _whole(*whole)
    store = file.store
    if not (hashes := store.hashes()) or not store.file_size:
        return None
    stock = Stock.of(store.file_size, hashes, whole=False)
    return Offered(stock, {piece: store.path(piece) for piece in hashes})


def _whole(path: Path, hashes: Mapping[Piece, bytes]) -> Offered:
    size = path.stat().st_size
    return Offered(Stock.of(size, hashes, whole=True), {Piece(0, size): path})
