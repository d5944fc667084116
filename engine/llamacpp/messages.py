"""What a peer and its llama.cpp process tell each other. Each request has one reply.

Messages and numbers lie in memory that both share, and one byte on a socket says whose turn it is.
"""

import mmap

import msgspec
import numpy as np

from peerd.protocol import limits
from peerd.protocol.model import Blocks

YOUR_TURN, ALIVE = b"!", b"."

BATCH_ROWS = limits.TURN_TOKENS
HEAD_ROWS = 32  # the most whose logits are made at once
CHUNK_BYTES = 1 << 20  # of weights

_MESSAGE_BYTES = 1 << 20


class Shared:
    """Views of the memory. A peer writes a batch's inputs to `rows`, and finds its outputs there."""

    def __init__(self, memory: mmap.mmap, width: int, vocabulary: int) -> None:
        self._message = memoryview(memory)[:_MESSAGE_BYTES]
        self.chunk = np.frombuffer(memory, np.uint8, CHUNK_BYTES, _MESSAGE_BYTES)
        floats = np.frombuffer(memory, np.uint8)[_MESSAGE_BYTES + CHUNK_BYTES :].view(np.float32)
        self.rows = floats[: BATCH_ROWS * width].reshape(BATCH_ROWS, width)
        self.logits = floats[BATCH_ROWS * width :].reshape(HEAD_ROWS, vocabulary)

    @staticmethod
    def size(width: int, vocabulary: int) -> int:
        return _MESSAGE_BYTES + CHUNK_BYTES + 4 * (BATCH_ROWS * width + HEAD_ROWS * vocabulary)

    def write(self, message: "Message") -> None:
        data = _encoder.encode(message)
        self._message[: 4 + len(data)] = len(data).to_bytes(4, "little") + data

    def read(self) -> "Message":
        message: Message = _decoder.decode(self._message[4 : 4 + int.from_bytes(self._message[:4], "little")])
        return message


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Gpu(msgspec.Struct, frozen=True):
    name: str  # as `--device` takes it
    description: str
    free_bytes: int
    shares_ram: bool
    bytes_per_second: float


class ListGpus(_Message, frozen=True):
    pass


class Gpus(_Message, frozen=True):
    gpus: list[Gpu]


EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"  # in the names of routed experts' tensors


class Offload(msgspec.Struct, frozen=True):
    device: str = "cpu"
    layers: int = 0  # the last so many are on the device, counting the head as one
    experts_in_ram: int = 0  # of the first so many blocks


class Table(msgspec.Struct, frozen=True):
    """The embedding, whose rows the child looks up itself."""

    type: int
    rows: int
    offset: int | None  # in the file; None if it is the one that llama.cpp has loaded


class Load(_Message, frozen=True):
    """Answered by a `Read` for each chunk of the file, then by `Loaded`."""

    file_bytes: int
    blocks: Blocks
    has_head: bool
    whole_only: bool  # it takes only tokens, and its outputs are those of the final norm
    table: Table | None
    offload: Offload
    threads: int
    cache_bytes: int
    outputs: list[bytes]  # the node that ends each block, and each of the padding


class Read(_Message, frozen=True):
    offset: int
    size: int


class Filled(_Message, frozen=True):
    size: int  # of the shared chunk


class Loaded(_Message, frozen=True):
    """The cache has room for this many pages, and as many sequences."""

    pages: int
    page: int


class Sequence(msgspec.Struct, frozen=True, array_like=True):
    number: int  # one that is new begins empty
    blocks: Blocks


class Step(msgspec.Struct, frozen=True, array_like=True):
    sequence: Sequence
    position: int
    count: int
    ids: list[int] | None  # None if its inputs are in the shared rows
    prompt: int


class _Edit(_Message, frozen=True):
    dropped: list[int]  # sequences that nobody holds any more


class Forward(_Edit, frozen=True):
    steps: list[Step]  # their rows follow one another


class Head(_Edit, frozen=True):
    rows: int


class Truncate(_Edit, frozen=True):
    sequence: Sequence
    length: int


class CopyPrefix(_Edit, frozen=True):
    source: Sequence
    target: Sequence
    length: int


class CatchUp(_Edit, frozen=True):
    sequence: Sequence
    position: int
    most: int


class Done(_Message, frozen=True):
    lacked: int = 0  # see `Backend.catch_up`
    logits: int = 0  # the shared logits are those of so many of the last rows
    emptied: str | None = None  # why it then dropped every sequence


class Failed(_Message, frozen=True):
    """It has dropped every sequence, or could not load."""

    reason: str


Request = Forward | Head | Truncate | CopyPrefix | CatchUp
Message = Request | ListGpus | Gpus | Load | Read | Filled | Loaded | Done | Failed

_encoder, _decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Message)
