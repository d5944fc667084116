"""Parses GGUF headers. The `gguf` package's reader takes seconds for a vocabulary, and trusts its counts."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from blake3 import blake3
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType

from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.files.gguf.storage import quoted
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import PIECE_HASH_BYTES

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_DIMENSIONS = 4
# Each read is as long as all before it, within these bounds, since it may be a request to the Hub.
_LEAST_READ_BYTES, _MOST_READ_BYTES = 16 << 10, 4 << 20

_AGAIN = "Download or copy it again."
_OTHER_FILES = {
    (b"version https://git-lfs",): "is only a Git LFS pointer. Run `git lfs pull`, or download the file.",
    (b"<!doctype", b"<html", b"<?xml"): "is a web page, not a GGUF file. Use the page's download link.",
    (b"lmgg", b"fmgg", b"tjgg"): "is in the GGML format, which came before GGUF. Use a GGUF of the model.",
}
_NOT_MODELS = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix, which serves only to quantise",
    **dict.fromkeys(("mmproj", "projector", "clip"), "a projector for images or sound"),
    "controlvector": "a control vector",
}


@dataclass(frozen=True)
class Header:
    where: str  # names the file in messages
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]  # each with `part` 0
    size: int
    hash: bytes
    file_size: int
    kinds: Mapping[str, int]  # see `Contents`

    @cached_property
    def pieces(self) -> list[Piece]:
        """In the file's order, so the header is the first."""
        tensors = (Piece(tensor.offset, tensor.size) for tensor in self.tensors.values() if tensor.size)
        return [Piece(0, self.size), *sorted(tensors)]


def read_header(read: Callable[[int, int], bytes], file_size: int, where: str) -> Header:
    """`read(start, end)` gives bytes of the file, and is called for consecutive ranges."""
    reader = _Reader(read, file_size, where)
    reader.check_format()
    tensor_count, key_count = reader.numbers("Q", 2)
    reader.check_count(tensor_count, limits.GGUF_TENSORS, "tensors")
    reader.check_count(key_count, limits.GGUF_KEYS, "keys")
    metadata = reader.named(key_count, "key", reader.value)
    tensors = reader.named(tensor_count, "tensor", reader.tensor)
    placed = reader.placed(tensors, metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT))
    digest = blake3(memoryview(reader.data)[: reader.at]).digest(PIECE_HASH_BYTES)
    return Header(where, metadata, placed, reader.at, digest, file_size, reader.kinds)


def contents_of(headers: Sequence[Header]) -> Contents:
    """Refuses files that are not, in this order, all the parts of one language model."""
    first, tensors = headers[0], dict[str, Tensor]()
    for key in ("general.type", "general.architecture"):
        if isinstance(kind := first.metadata.get(key), str) and kind in _NOT_MODELS:
            raise SetupError(f"{first.where} is {_NOT_MODELS[kind]}, not a model. Give the model's own file.")
    for part, header in enumerate(headers):
        _check_place(header, part, len(headers))
        _check_belongs(header, first, tensors.keys() & header.tensors.keys())
        tensors |= {name: tensor._replace(part=part) for name, tensor in header.tensors.items()}
    if not tensors:
        raise SetupError(f"{first.where} holds no weights. Give the model's own file.")
    if headers[1:] and (stated := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise SetupError(
            f"{first.where} and its other parts hold {len(tensors):,} tensors, but should hold "
            f"{quoted(stated)}. Download all parts again from one place."
        )
    if len(tensors) > limits.GGUF_TENSORS:
        raise SetupError(f"{first.where} and its other parts hold over {limits.GGUF_TENSORS:,} tensors.")
    return Contents(first.metadata, tensors, first.kinds)


def _check_place(header: Header, part: int, parts: int) -> None:
    number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
    if not (isinstance(number, int) and isinstance(count, int)):
        raise SetupError(f"{header.where} has a damaged header (its part has no number). {_AGAIN}")
    if (number, count) != (part, parts):
        raise SetupError(
            f"{header.where} is part {number + 1} of {count}, but its name makes it part {part + 1} of "
            f"{parts}. Keep all parts in one folder, under their own names, like NAME-00001-of-00003.gguf."
        )


def _check_belongs(header: Header, first: Header, repeated: Iterable[str]) -> None:
    keys = ("general.architecture", "general.name", "general.file_type", "split.tensors.count")
    shared = (key for key in keys if key in header.metadata and key in first.metadata)
    reasons = [f"its {key} differs" for key in shared if header.metadata[key] != first.metadata[key]]
    reasons += [f"an earlier part holds {quoted(name)} too" for name in sorted(repeated)[:1]]
    if reasons and header is not first:
        raise SetupError(
            f"{header.where} is not a part of the same model as {first.where}: {reasons[0]}. "
            "Download all parts again from one place."
        )


class _Reader:
    def __init__(self, read: Callable[[int, int], bytes], file_size: int, where: str) -> None:
        self._read, self._file_size, self._where = read, file_size, where
        self._values = 0
        self.data = bytearray()
        self.at = 0
        self.kinds: dict[str, int] = {}

    def check_format(self) -> None:
        self._reach(min(self._file_size, 64))
        if not MAGIC.startswith(self.data[:4]):
            start = self.data[:64].lstrip().lower()
            faults = (fault for signs, fault in _OTHER_FILES.items() if start.startswith(signs))
            raise SetupError(f"{self._where} {next(faults, f'is not a GGUF file. {_AGAIN}')}")
        _, version = self.numbers("I", 2)
        if version not in _VERSIONS:
            swapped = int.from_bytes(self.data[4:8], "big") in _VERSIONS
            kind = "is for big-endian machines" if swapped else f"is in version {version} of GGUF"
            raise SetupError(f"{self._where} {kind}. Use a little-endian file of version 2 or 3.")

    def check_count(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise SetupError(
                f"{self._where} claims {count:,} {what} in its header, and the limit is {most:,}. "
                f"It is probably damaged. {_AGAIN}"
            )

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + count * struct.calcsize(f"<{code}")
        self._reach(self.at)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def strings(self, count: int) -> list[str]:
        """Nearly all of the time goes here."""
        data, at, strings, length_at = self.data, self.at, [], _LENGTH.unpack_from
        for _ in range(count):
            if (start := at + _LENGTH.size) > len(data):
                self._reach(start)
            if (at := start + length_at(data, at)[0]) > len(data):
                self._reach(at)
            strings.append(data[start:at].decode("utf-8", "surrogateescape"))
        self.at = at
        return strings

    def named(self, count: int, what: str, read: Callable[[str], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            (name,) = self.strings(1)
            if name in found:
                raise self._damaged(f"the {what} {quoted(name)} comes twice")
            found[name] = read(name)
        return found

    def value(self, key: str) -> Any:
        (kind,), count = self.numbers("I", 1), 1
        if is_array := kind == _ARRAY:
            (kind,), (count,) = self.numbers("I", 1), self.numbers("Q", 1)
        if kind != _STRING and kind not in NUMBER_CODES:
            raise self._damaged(f"{quoted(key)} has a value of the unknown kind {kind}")
        self.kinds[key] = kind
        self._values += count
        self.check_count(self._values, limits.GGUF_VALUES, "values")
        values = self.strings(count) if kind == _STRING else list(self.numbers(NUMBER_CODES[kind], count))
        return values if is_array else values[0]

    def tensor(self, name: str) -> Tensor:
        """Its offset still counts from the first tensor's."""
        (dimensions,) = self.numbers("I", 1)
        if dimensions > _MOST_DIMENSIONS:
            raise self._damaged(f"{quoted(name)} has {dimensions:,} dimensions")
        shape = self.numbers("Q", dimensions)[::-1]
        (number,), (offset,) = self.numbers("I", 1), self.numbers("Q", 1)
        if number not in GGML_QUANT_SIZES:
            raise SetupError(
                f"{self._where} stores {quoted(name)} in the unknown type {number}, perhaps that of a new "
                "version or a fork of llama.cpp. Use a usual quantisation, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(number)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if (shape[-1] if shape else 1) % block:
            raise self._damaged(f"the rows of {quoted(name)} are not whole blocks of {kind.name}")
        return Tensor(kind.name, shape, 0, offset, math.prod(shape) // block * block_bytes)

    def placed(self, tensors: dict[str, Tensor], alignment: Any) -> dict[str, Tensor]:
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its alignment is {quoted(alignment)}")
        start, end, last = self.at + -self.at % alignment, 0, ""
        for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].size)):
            if tensor.offset % alignment:
                raise self._damaged(f"the offset of {quoted(name)} is not a multiple of {alignment}")
            if tensor.offset < end:
                raise self._damaged(f"{quoted(name)} overlaps {quoted(last)}")
            end, last = tensor.offset + tensor.size, name
        if tensors and start + end > self._file_size:
            raise self._cut_short(f"{quoted(last)} ends at byte {start + end:,}")
        return {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}

    def _reach(self, end: int) -> None:
        if end <= (held := len(self.data)):
            return
        if end > self._file_size:
            raise self._cut_short(f"its header goes on to byte {end:,}")
        self.check_count(end, limits.GGUF_HEADER_BYTES, "bytes")
        ahead = held + min(max(held, _LEAST_READ_BYTES), _MOST_READ_BYTES)
        self.data += self._read(held, min(max(end, ahead), self._file_size, limits.GGUF_HEADER_BYTES))
        if end > len(self.data):
            raise self._cut_short("it shrank while it was read")

    def _cut_short(self, evidence: str) -> SetupError:
        return SetupError(
            f"{self._where} is cut short or damaged: it has {self._file_size:,} bytes, but {evidence}. "
            f"{_AGAIN}"
        )

    def _damaged(self, fault: str) -> SetupError:
        return SetupError(f"{self._where} has a damaged header ({fault}). {_AGAIN}")
