"""A span as a GGUF file of its own. It is never written: its bytes are read from the model's on demand."""

import bisect
import math
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.files.gguf.header import MAGIC, NUMBER_CODES
from peerd.engine.files.gguf.storage import EMBEDDING, HEAD, block_of
from peerd.engine.files.gguf.weights import Read
from peerd.engine.llamacpp.messages import Table
from peerd.engine.llamacpp.renumbering import Renumbered
from peerd.protocol.model import Blocks

_VERSION, _ALIGNMENT = 3, 32
_SMALLEST_TYPES = ("Q1_0", "Q4_0", "F16")

Bytes = NDArray[np.uint8]


class Entry(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    source: str | None  # the model's tensor; None for zeros that llama.cpp insists on, and never reads

    @property
    def size(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // block * block_bytes


def end_entries(tensors: dict[str, Tensor], *, first: bool, last: bool) -> Iterator[Entry]:
    """Of the tensors outside blocks. Without the head, the vocabulary is cut to one token."""
    vocabulary = tensors[EMBEDDING].shape[0]
    for name, tensor in tensors.items():
        if block_of(name) is not None:
            continue
        if name == EMBEDDING and last and not first and HEAD in tensors:
            yield unread(name, tensor)
        elif not last and (name == EMBEDDING or name.startswith("output")):
            by_token = name in (EMBEDDING, HEAD) or tensor.shape == (vocabulary,)
            yield Entry(name, "F32", (1, *tensor.shape[1:]) if by_token else tensor.shape, None)
        else:
            yield Entry(name, tensor.type, tensor.shape, name)


class Excerpt:
    def __init__(self, contents: Contents, shown: Renumbered, blocks: Blocks, total: int, read: Read) -> None:
        """`contents` has only the text model's tensors."""
        self._read, self._factors = read, shown.factors
        first, last, embedding = blocks.start == 0, blocks.end == total, contents.tensors[EMBEDDING]
        self.entries = list(end_entries(dict(contents.tensors), first=first, last=last))
        numbers: dict[int | None, list[int]] = {}  # padding may repeat a block
        for number, block in enumerate(shown.blocks):
            numbers.setdefault(block, []).append(number)
        for name, tensor in contents.tensors.items():
            for number in numbers.get(block_of(name), ()):
                renamed = f"blk.{number}.{name.split('.', 2)[2]}"
                is_padding = number >= blocks.count
                self.entries.append(
                    unread(renamed, tensor) if is_padding else Entry(renamed, tensor.type, tensor.shape, name)
                )

        architecture = contents.metadata["general.architecture"]
        metadata = {
            "general.architecture": (GGUFValueType.STRING, architecture),
            "tokenizer.ggml.model": (GGUFValueType.STRING, "none"),
            **shown.metadata,
            f"{architecture}.vocab_size": (GGUFValueType.UINT32, embedding.shape[0] if last else 1),
        }
        header = np.frombuffer(_header(metadata, self.entries), np.uint8)
        self.size = len(header)
        self._starts: list[int] = [0]
        self._pieces: list[Callable[[int, int], Bytes]] = [lambda start, end: header[start:end]]
        for entry in self.entries:
            self._append(entry)
        self.table = None
        if first:
            kind, rows = GGMLQuantizationType[embedding.type], embedding.shape[0]
            self.table = Table(kind, rows, None if last else self.size)
        if first and not last:
            self._append(Entry(EMBEDDING, embedding.type, embedding.shape, EMBEDDING))

    def read(self, offset: int, most: int) -> Bytes:
        """Stops at the end of a tensor, as the next one that llama.cpp wants may lie anywhere."""
        index = bisect.bisect_right(self._starts, offset) - 1
        start = self._starts[index]
        end = self._starts[index + 1] if index + 1 < len(self._starts) else self.size
        return self._pieces[index](offset - start, min(offset + most, end) - start)

    def _append(self, entry: Entry) -> None:
        stored = _zeros if entry.source is None else partial(self._stored, entry.source, entry.size)
        for piece, size in (stored, entry.size), (_zeros, -entry.size % _ALIGNMENT):
            if size:
                self._starts.append(self.size)
                self._pieces.append(piece)
                self.size += size

    def _stored(self, name: str, size: int, start: int, end: int) -> Bytes:
        if name not in self._factors:
            return self._read(name, start, end)
        scaled = self._read(name, 0, size).view(np.float32) * np.float32(self._factors[name])
        return scaled.view(np.uint8)[start:end]


def unread(name: str, tensor: Tensor) -> Entry:
    """Small tensors keep their type, since some operations take no other."""
    kind = tensor.type
    if name == EMBEDDING or _block_length(kind) > 1:
        kind = next(each for each in _SMALLEST_TYPES if tensor.shape[-1] % _block_length(each) == 0)
    return Entry(name, kind, tensor.shape, None)


def _zeros(start: int, end: int) -> Bytes:
    return np.zeros(end - start, np.uint8)


def _block_length(kind: str) -> int:
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]


def _header(metadata: dict[str, tuple[int, Any]], entries: list[Entry]) -> bytes:
    """The `gguf` package writes only to a file."""
    parts, offset = [MAGIC, struct.pack("<IQQ", _VERSION, len(entries), len(metadata))], 0
    for key, (kind, value) in metadata.items():
        is_list = isinstance(value, list)
        parts.append(_string(key))
        parts.append(struct.pack("<I", GGUFValueType.ARRAY if is_list else kind))
        parts.append(struct.pack("<IQ", kind, len(value)) if is_list else b"")
        for each in value if is_list else [value]:
            is_text = kind == GGUFValueType.STRING
            parts.append(_string(each) if is_text else struct.pack(f"<{NUMBER_CODES[kind]}", each))
    for entry in entries:
        kind, shape = GGMLQuantizationType[entry.type], entry.shape[::-1]
        parts += [_string(entry.name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)]
        offset += entry.size + -entry.size % _ALIGNMENT
    header = b"".join(parts)
    return header + bytes(-len(header) % _ALIGNMENT)


def _string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data
