"""What peers need to know about a model without loading it."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated

import msgspec

from peerd.protocol import limits

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]

REVISION = r"\w[\w.+=-]*(/\w[\w.+=-]*)*"  # It becomes a path in the Hub's cache.
ADAPTER_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_./+-]{0,63}\Z"
ADAPTER_NAME_RULE = "a name of up to 64 letters, digits and _./+-"
Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]


class Blocks(msgspec.Struct, frozen=True, order=True, array_like=True):
    """A half-open range of the model's blocks."""

    start: Count
    end: Count

    @property
    def count(self) -> int:
        return self.end - self.start

    def covers(self, other: "Blocks") -> bool:
        return self.start <= other.start < other.end <= self.end

    def __str__(self) -> str:
        return f"{self.start}:{self.end}"


PIECE_HASH_BYTES = 16  # of BLAKE3
PieceHashes = Annotated[bytes, msgspec.Meta(max_length=(1 + limits.GGUF_TENSORS) * PIECE_HASH_BYTES)]

Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[tuple[Stop, ...], msgspec.Meta(max_length=limits.STOP_STRINGS)]


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model's identity. `files` maps each file that shapes its answers to its SHA-256, in hex."""

    name: str
    revision: str | None
    files: dict[str, str]
    # Of a GGUF file's header, then of each tensor in the file's order, from whoever has read the whole file.
    pieces: Annotated[dict[str, PieceHashes], msgspec.Meta(max_length=limits.GGUF_PARTS)] = {}
    # For sampling, from the first peer's Ollama store. All entries must agree, since a client may change its.
    defaults: Annotated[dict[str, int | float], msgspec.Meta(max_length=16)] = {}
    stops: Stops = ()  # likewise
    extras: dict[str, str] = {}  # like `files`, but the first release's digest leaves them out

    @property
    def all_files(self) -> dict[str, str]:
        return self.extras | self.files

    @property
    def digest(self) -> str:
        """Of `files` alone, so that a copy on a disk matches the Hub's model."""
        return hashlib.sha256(msgspec.json.encode(self.files, order="sorted")).hexdigest()

    def __str__(self) -> str:
        return f"{self.name} ({self.digest[:12]})"


class AdapterId(msgspec.Struct, frozen=True, order=True, array_like=True):
    name: Annotated[str, msgspec.Meta(pattern=ADAPTER_NAME)]
    digest: Digest  # of its files

    @classmethod
    def of(cls, name: str, files: Manifest) -> "AdapterId":
        return cls(name, files.digest[:32])  # shortened, as records repeat it for each span

    def __str__(self) -> str:
        return f"{self.name} ({self.digest[:12]})"


Adapters = Annotated[tuple[AdapterId, ...], msgspec.Meta(max_length=limits.ADAPTERS)]


class Ban(msgspec.Struct, frozen=True, array_like=True):
    """Tokens that are not chosen, unless a grammar leaves no other."""

    tokens: tuple[Count, ...]
    within: Count | None = None  # only among so many of the answer's first tokens
    after: tuple[Count, ...] = ()  # only straight after these


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Checked sampling parameters. The defaults filter nothing, and an unknown one is refused."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Annotated[dict[int, float], msgspec.Meta(max_length=limits.BIASED_TOKENS)] = {}
    logprobs: Annotated[int, msgspec.Meta(ge=0, le=limits.TOP_LOGPROBS)] | None = None  # of how many rivals
    grammar: Annotated[str, msgspec.Meta(max_length=limits.GRAMMAR_BYTES)] | None = None  # of the answer
    answer_start: Count = 0  # the position from which the grammar and the two penalties count
    typical_p: float = 1.0
    repetition_window: Count | None = None
    bans: tuple[Ban, ...] = ()

    def for_any_wire(self) -> "Sampling":
        """Without what a peer before `SCORING_WIRE` would refuse."""
        # A float is left out of a message only if it is the default itself, not just equal to it.
        return msgspec.structs.replace(self, typical_p=Sampling().typical_p, repetition_window=None, bans=())


class Scoring(msgspec.Struct, frozen=True, array_like=True):
    """Asks for the `Scores` of the given tokens at these positions."""

    start: Positive
    end: Count
    rivals: Annotated[int, msgspec.Meta(ge=0, le=limits.TOP_LOGPROBS)]

    def within(self, start: int, end: int) -> range:
        return range(max(start, self.start), min(end, self.end))


class Scores(msgspec.Struct, frozen=True, array_like=True):
    """The model's own log-probabilities, before any penalty or filter."""

    sampled: float
    likeliest: list[tuple[int, float]]


class ModelInfo(msgspec.Struct, frozen=True):
    manifest: Manifest
    blocks: int
    vocabulary: int
    context: int
    end_tokens: frozenset[int]
    sampling: Sampling
    stops: tuple[str, ...] = ()  # for a request that gives none
    min_new_tokens: int = 0  # likewise


class CacheTerm(msgspec.Struct, frozen=True, array_like=True):
    """A cost that at most `blocks` of any `period` consecutive blocks have."""

    size: Positive  # in bytes, per position and block
    blocks: Positive
    period: Positive
    positions: Positive | None = None  # it grows no further than this

    @classmethod
    def bounding(cls, sizes: Sequence[int], positions: int | None = None) -> Iterator["CacheTerm"]:
        """One for each size that blocks have, with the period that overstates it least."""
        counts = range(1, len(sizes) + 1)
        for size in sorted(set(sizes) - {0}):
            before = list(accumulate((each == size for each in sizes), initial=0))
            most = [max(b - a for a, b in zip(before, before[count:], strict=False)) for count in counts]
            terms = (cls(size, blocks, period, positions) for period, blocks in enumerate(most, 1))
            yield min(terms, key=lambda term: sum(map(term.among, counts)))

    def among(self, blocks: int) -> int:
        periods, rest = divmod(blocks, self.period)
        return periods * self.blocks + min(rest, self.blocks)


class CacheShape(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a leg's cache costs. It grows by pages of `page` positions."""

    block_bytes: Count  # per position and block: keys and values
    output_bytes: Positive  # per position: the leg's output
    page: Positive = 1
    state_bytes: Count = 0  # per block, whatever the length: a recurrent state
    # The fields above count every block as the largest. If blocks differ, these are a second, closer bound.
    terms: tuple[CacheTerm, ...] = ()

    @property
    def width(self) -> int:
        """Of the hidden state, which is kept in float32."""
        return self.output_bytes // 4

    def size(self, blocks: int, tokens: int) -> int:
        """Enough for any `blocks` consecutive blocks."""
        positions = -(-tokens // self.page) * self.page
        size = blocks * (positions * self.block_bytes + self.state_bytes)
        if self.terms:
            costs = (t.among(blocks) * t.size * min(positions, t.positions or positions) for t in self.terms)
            size = min(size, sum(costs))
        return size + positions * self.output_bytes


class Footprint(msgspec.Struct, frozen=True, omit_defaults=True):
    """The memory that weights take once loaded."""

    block_bytes: tuple[int, ...]
    embedding_bytes: int
    head_bytes: int
    shared_bytes: int  # counted in both of the above, but held once by a peer with both ends
    cache: CacheShape
    read_bytes: Count = 0  # by a token in the mean block, if not all: it uses only some experts

    @property
    def block_reads(self) -> tuple[int, ...]:
        return (self.read_bytes,) * len(self.block_bytes) if self.read_bytes else self.block_bytes

    def weights(self, blocks: Blocks) -> int:
        first, last = blocks.start == 0, blocks.end == len(self.block_bytes)
        ends = first * self.embedding_bytes + last * self.head_bytes - (first and last) * self.shared_bytes
        return sum(self.block_bytes[blocks.start : blocks.end]) + ends


class Tensor(msgspec.Struct, frozen=True, array_like=True):
    """Little-endian values in row-major order. `dtype` is float32, float16 or bfloat16."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
