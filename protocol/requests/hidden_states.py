"""Calls that carry hidden states and gradients in place of tokens. `docs/protocol.md` shows them."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import PeerId
from peerd.protocol.membership.records import Name
from peerd.protocol.model import AdapterId, Blocks, Count, Positive, Tensor
from peerd.protocol.requests.events import RouteLeg

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

# Where a forward call's hidden states are wanted: after its last block, after each leg, or after each block.
Taps = Literal["last", "legs", "blocks"]
Lengths = Annotated[tuple[Positive, ...], msgspec.Meta(max_length=limits.PROMPT_TOKENS)]


class Forward(msgspec.Struct, frozen=True, tag=True):
    """One sequence. Its rows have no token ids, so `stand_in_ids` names them for the legs' caches."""

    ids: Annotated[list[Annotated[int, msgspec.Meta(lt=0)]], msgspec.Meta(max_length=limits.PROMPT_TOKENS)]
    wanted: Count  # the first position whose outputs the caller lacks
    scope: Name  # only calls of one scope see each other's caches
    taps: Taps = "last"
    keep: bool = False  # hold the reservations, and so the caches, for the next call
    max_length: Positive | None = None  # reserve this many positions at once
    batch: Positive = 1  # how many such sequences must have room together
    adapter: AdapterId | None = None


class Backward(msgspec.Struct, frozen=True, tag=True):
    """Whole sequences, whose rows lie one after another."""

    lengths: Lengths


class Compute(msgspec.Struct, frozen=True, tag="compute"):
    """A call like `Generate`. The client keeps all tensors, and each new route fetches them anew."""

    session: Name
    blocks: Blocks
    direction: Forward | Backward = msgspec.field(name="work")
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    resumed: bool = False
    lost: Annotated[list[PeerId], msgspec.Meta(max_length=limits.ENTRIES_OFFERED)] = []
    model: Name | None = None  # its digest


class Restart(msgspec.Struct, frozen=True, tag="restart"):
    """The entry begins the work on these legs, and will send all results anew."""

    legs: list[RouteLeg]


class Fetch(msgspec.Struct, frozen=True, tag="fetch"):
    """Asks the client for `Rows`."""

    gradient: bool
    block: Count
    start: Count
    end: Count


class Rows(msgspec.Struct, frozen=True, tag="rows"):
    """Hidden states as they enter `block`, or their gradients, from `position` on."""

    gradient: bool
    block: Count
    position: Count
    values: Tensor


def check_tensor(name: str, tensor: Tensor, *, rows: int | None = None, width: int | None = None) -> None:
    if tensor.dtype not in _ITEM_BYTES:
        raise InvalidRequest(f"{name} has the dtype {tensor.dtype[:20]!r}; use {', '.join(_ITEM_BYTES)}")
    shape = tensor.shape
    if len(shape) != 2 or min(shape) < 1 or shape != (rows or shape[0], width or shape[1]):
        raise InvalidRequest(f"{name} has the shape {shape[:4]}, not ({rows or 'rows'}, {width or 'width'})")
    if len(tensor.data) != shape[0] * _row_bytes(tensor):
        raise InvalidRequest(f"{name} has {len(tensor.data)} bytes, which do not fill the shape {shape}")


def rows_of(tensor: Tensor, start: int, end: int) -> Tensor:
    end, size = min(end, tensor.shape[0]), _row_bytes(tensor)
    return Tensor(tensor.dtype, (end - start, tensor.shape[1]), tensor.data[start * size : end * size])


def joined(parts: Sequence[Tensor]) -> Tensor:
    if len({(part.dtype, part.shape[1]) for part in parts}) > 1:
        raise InvalidRequest("the rows of one call differ in dtype or width; convert them to one")
    shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
    return Tensor(parts[0].dtype, shape, b"".join(part.data for part in parts))


def steps_between(start: int, end: int) -> list[tuple[int, int]]:
    return [(at, min(at + limits.STEP_TOKENS, end)) for at in range(start, end, limits.STEP_TOKENS)]


def stand_in_ids(tensor: Tensor) -> list[int]:
    """Equal for equal rows, and negative, so that none is ever a token's."""
    data, size = memoryview(tensor.data), _row_bytes(tensor)
    digests = (hashlib.sha256(data[at : at + size]).digest() for at in range(0, len(data), size))
    return [-1 - (int.from_bytes(digest[:8]) >> 1) for digest in digests]


def _row_bytes(tensor: Tensor) -> int:
    return tensor.shape[1] * _ITEM_BYTES[tensor.dtype]
