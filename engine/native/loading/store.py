"""Keeps quantised weights on disk. Losing a file costs only the time to quantise it again.

A file holds one unit of a model, which is a block or one tensor of an end: its tensors as they lie in memory,
then a CRC-32 of its name and those bytes. It is written under a name of its own, then renamed.
"""

from __future__ import annotations

import contextlib
import errno
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

import numpy as np
import structlog

from peerd.engine.backend import Floats
from peerd.engine.files.disk import tenancy
from peerd.engine.files.disk.freeing import OverLimit, make_room
from peerd.engine.native import extension
from peerd.engine.native.precision import Formats

log = structlog.get_logger()

if TYPE_CHECKING:  # The kernel may not have been built.
    Tensor: TypeAlias = Floats | extension.kernel.Matrix

_CHUNK_BYTES = 1 << 20
_CHECKSUM_BYTES = 4
# The last of a disk is left for files that matter more.
_SPARE_DISK_BYTES = 512 << 20
# A draft that has not grown for this long was left by a peer that was killed.
_ABANDONED_SECONDS = 3600


class Store:
    """The units of one model in one format. Any number of threads and peers may use its folder at once."""

    def __init__(self, digest: str, formats: Formats) -> None:
        self._key = f"{digest}/{formats.packing}"
        self.folder = tenancy.cache_folder() / "quantized" / self._key
        tenancy.use(self._key)

    def restore(self, unit: str, tensors: Iterable[Tensor]) -> bool:
        """Fills `tensors`. If it returns False, they may hold anything."""
        path = self.folder / unit
        try:
            with path.open("rb") as file:
                if self._read(file, unit, tensors):
                    return True
            reason = "the file is damaged"
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            reason = str(error)
        log.warning("kept weights cannot be used, so they are quantised again", path=str(path), reason=reason)
        return False

    def keep(self, unit: str, tensors: list[Tensor]) -> bool:
        """Warns and returns False if the disk will not take it."""
        draft = self.folder / f"{unit}.{uuid.uuid4().hex}.draft"
        try:
            self._remove_abandoned_drafts()
            make_room(sum(map(packed_bytes, tensors)) + _CHECKSUM_BYTES, "the quantised weights")
            nearest = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
            if shutil.disk_usage(nearest).free < sum(map(packed_bytes, tensors)) + _SPARE_DISK_BYTES:
                raise OSError(errno.ENOSPC, "The disk is almost full")
            self.folder.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                self._write(file, unit, tensors)
            # Without fsync: a file that a power cut has spoilt fails its checksum.
            draft.replace(self.folder / unit)
        except (OSError, OverLimit) as error:
            log.warning(
                "the quantised weights cannot be kept, so the next start will quantise again",
                folder=str(self.folder),
                reason=str(error),
            )
            return False
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        return True

    def same(self, one: str, other: str) -> bool:
        """Whether both units are kept, with the same tensors."""
        paths = self.folder / one, self.folder / other
        with contextlib.suppress(OSError), paths[0].open("rb") as ours, paths[1].open("rb") as theirs:
            total = paths[0].stat().st_size - _CHECKSUM_BYTES
            lengths = (min(_CHUNK_BYTES, total - offset) for offset in range(0, total, _CHUNK_BYTES))
            return total > 0 and all(ours.read(length) == theirs.read(length) for length in lengths)
        return False

    def _read(self, file: BinaryIO, unit: str, tensors: Iterable[Tensor]) -> bool:
        checksum = self._first_checksum(unit)
        for tensor, offset, length in _chunks(tensors):
            chunk = file.read(length)
            if len(chunk) != length:
                return False
            checksum = zlib.crc32(chunk, checksum)
            if isinstance(tensor, np.ndarray):
                tensor.data.cast("B")[offset : offset + length] = chunk
            else:
                extension.kernel.write_packed(tensor, offset, chunk)
        return file.read(_CHECKSUM_BYTES + 1) == checksum.to_bytes(_CHECKSUM_BYTES, "little")

    def _write(self, file: BinaryIO, unit: str, tensors: Iterable[Tensor]) -> None:
        checksum = self._first_checksum(unit)
        for tensor, offset, length in _chunks(tensors):
            chunk = bytearray(length)
            if isinstance(tensor, np.ndarray):
                chunk[:] = tensor.data.cast("B")[offset : offset + length]
            else:
                extension.kernel.read_packed(tensor, offset, chunk)
            checksum = zlib.crc32(chunk, checksum)
            file.write(chunk)
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))

    def _first_checksum(self, unit: str) -> int:
        """Covers the name, so that a sound file in the wrong place fails too."""
        return zlib.crc32(f"{self._key}/{unit}".encode())

    def _remove_abandoned_drafts(self) -> None:
        for draft in self.folder.glob("*.draft"):
            with contextlib.suppress(OSError):  # Another peer may have just renamed or removed it.
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()


def packed_bytes(tensor: Tensor) -> int:
    return tensor.nbytes if isinstance(tensor, np.ndarray) else extension.kernel.packed_bytes(tensor)


def _chunks(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
    for tensor in tensors:
        total = packed_bytes(tensor)
        for offset in range(0, total, _CHUNK_BYTES):
            yield tensor, offset, min(_CHUNK_BYTES, total - offset)
