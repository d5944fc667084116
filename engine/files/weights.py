"""Reads safetensors files by row slices. Nothing is mapped, so a tensor takes memory only while in use."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from peerd.engine.backend import Floats
from peerd.engine.files.stamps import Stamp, changed, take_stamp
from peerd.engine.files.text_model import text_name
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import Count

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
}


class TensorHeader(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class Header(msgspec.Struct, frozen=True):
    path: Path
    stamp: Stamp  # from before the file was read or hashed
    data_start: int
    entries: dict[str, TensorHeader]
    # Where each tensor lies, if `path` holds only the header.
    locate: Callable[[Piece], tuple[Path, Stamp, int]] | None = None

    def piece(self, entry: TensorHeader) -> Piece:
        return Piece(self.data_start + entry.data_offsets[0], entry.data_offsets[1] - entry.data_offsets[0])

    @property
    def pieces(self) -> list[Piece]:
        """In the file's order, so the header is the first."""
        tensors = {piece for piece in map(self.piece, self.entries.values()) if piece.size > 0}
        return [Piece(0, self.data_start), *sorted(tensors)]


def to_float32(values: NDArray[Any]) -> Floats:
    """Widens values held in one of the `STORAGE` types."""
    if values.dtype == np.uint16:
        widened: Floats = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return widened
    return values.astype(np.float32, copy=False)


def from_float32(values: Floats, dtype: str) -> NDArray[Any]:
    """Undoes `to_float32`, for values that the `STORAGE` type holds exactly."""
    narrowed: NDArray[Any] = values.view(np.uint32) >> 16 if dtype == "bfloat16" else values
    return narrowed.astype(STORAGE[dtype], copy=False)


def read_header(path: Path, file_size: int | None = None) -> Header:
    """With a `file_size`, `path` need hold only the header."""
    stamp = take_stamp(path)
    size = file_size or stamp.size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise damaged(path, "is not a safetensors file (a clone without Git LFS holds only pointers)")
        if size < 8 + length:
            raise damaged(path, f"is cut short, at {size:,} bytes")
        try:
            fields = msgspec.json.decode(file.read(length), type=dict[str, Any])
            fields.pop("__metadata__", None)
            entries = msgspec.convert(fields, dict[str, TensorHeader])
        except ValueError as error:
            raise damaged(path, f"has a damaged header ({error})") from error
    needed = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size < needed:
        raise damaged(path, f"is cut short, at {size:,} of {needed:,} bytes")
    for name, entry in entries.items():
        first, last = entry.data_offsets
        storage = STORAGE.get(DTYPE_NAMES.get(entry.dtype, ""))
        if storage is not None and last - first != math.prod(entry.shape) * storage.itemsize:
            raise damaged(path, f"has a damaged header ({name} does not fit its shape)")
    return Header(path, stamp, 8 + length, entries)


def damaged(path: Path, fault: str) -> SetupError:
    # The Hub's cache would link a deleted name to the same bad contents again.
    target = path.resolve() if path.is_symlink() else "it"
    return SetupError(f"{path} {fault}. Delete {target} and download it again.")


@contextlib.contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename is None:  # not about a file, so perhaps raised by `progress`
            raise
        raise SetupError(f"Cannot read {error.filename}: {error.strerror}. Check that path.") from error


class Safetensors:
    """The `Weights` of a checkpoint. A shard is opened, and so downloaded, when first needed.

    Tensors go by the names that the text model gives them.
    """

    def __init__(
        self, config: Mapping[str, Any], files: Mapping[str, str], open_file: Callable[[str], Header]
    ) -> None:
        self.config = config
        self._places = {text_name(stored): (file, stored) for stored, file in files.items()}
        self._open_file = open_file

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A dtype that is not in `STORAGE` keeps its name from the file."""
        _, entry = self._find(name)
        return DTYPE_NAMES.get(entry.dtype, entry.dtype), entry.shape

    def read(self, name: str, start: int = 0, end: int | None = None) -> NDArray[Any]:
        _, entry = self._find(name)
        if entry.dtype not in DTYPE_NAMES:
            raise SetupError(f"{name} is stored as {entry.dtype}. Use the model's 16-bit or 32-bit weights.")
        return self._read(name, STORAGE[DTYPE_NAMES[entry.dtype]], start, end)

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> NDArray[np.uint8]:
        """Rows of a tensor whose values take one byte each."""
        header, entry = self._find(name)
        if entry.data_offsets[1] - entry.data_offsets[0] != math.prod(entry.shape):
            raise damaged(header.path, f"has a damaged header ({name} does not fit its shape)")
        return self._read(name, np.dtype(np.uint8), start, end)

    def _read(self, name: str, storage: np.dtype[Any], start: int, end: int | None) -> NDArray[Any]:
        header, entry = self._find(name)
        rows = range(entry.shape[0] if entry.shape else 1)[start:end]
        values = np.empty((len(rows), *entry.shape[1:]), storage)
        row_bytes = math.prod(entry.shape[1:]) * storage.itemsize
        piece = header.piece(entry)
        path, checked, offset = (
            header.locate(piece)
            if header.locate and piece.size
            else (header.path, header.stamp, piece.offset)
        )
        try:
            with path.open("rb") as file:
                file.seek(offset + rows.start * row_bytes)
                count = file.readinto(values.reshape(-1).data)
                stamp = Stamp.of(os.fstat(file.fileno()))
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}. Check that path.") from error
        if count != values.nbytes or stamp != checked:
            raise changed(path)
        return values if entry.shape else values.reshape(())

    def _find(self, name: str) -> tuple[Header, TensorHeader]:
        if name not in self._places:
            raise SetupError(f"The checkpoint lacks the tensor {name}. Use a complete copy of the model.")
        file, name = self._places[name]
        header = self._open_file(file)
        if name not in header.entries:
            raise damaged(header.path, f"lacks the tensor {name}, which the index places there")
        return header, header.entries[name]
