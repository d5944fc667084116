"""The `Engine` and `Text` interfaces, through which actors use a model."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import msgspec

from peerd.protocol.model import Adapters, Blocks, CacheShape, Sampling, Scores, Tensor
from peerd.protocol.requests.chat import ChatMessage, ReplyForm, Thinking
from peerd.protocol.requests.options import Options

# One leg's attention cache and outputs. Only its engine looks inside; dropping it frees it.
Cache = Any

# A grammar that an engine has prepared. Any number of legs may share it.
Compiled = Any

# Called with a label, the amount done and the total, in bytes. It may raise to abandon the work.
OnProgress = Callable[[str, int, int], None]

# Called often during slow work. It raises once nobody waits for the result.
Check = Callable[[], None]


class EngineLost(Exception):
    """Through no fault of a request, an engine has lost all its caches. New ones will work."""


class Work(msgspec.Struct, frozen=True):
    """One leg's share of an engine call. Running it twice gives the same result.

    The engine computes `tokens[position:]` into the cache, in place of all that the cache held from
    `position` on. If that slice is empty, the cache is left alone, even when it is longer than `tokens`.
    The tokens before `position` must be those that the cache holds, since the engine reads each only once.
    """

    cache: Cache
    tokens: Sequence[int]  # the session's ids from position 0; negative for rows that have none
    position: int
    hidden: Tensor | None = None  # the leg's inputs, unless block 0 is to embed; may have spare rows
    hidden_position: int = 0  # the position of the first row of `hidden`
    outputs: int = 0  # return the leg's outputs at this many of the last positions of `tokens`
    samples: int = 0  # sample the token that follows each of this many last positions
    sampling: Sampling = Sampling()
    room: int = 0  # the cache may take memory for this many positions at once, until it is truncated
    compiled: Compiled = None  # the grammar of `sampling`, if it has one
    may_wait: bool = False  # its caller runs it again if the outcome is `catching_up`
    scored: range = range(0)  # score the given tokens at these positions, none of which is 0
    rivals: int = 0  # for each of those


class Outcome(msgspec.Struct, frozen=True):
    hidden: Tensor | None = None
    sampled: Sequence[int] = ()
    scores: Sequence[Scores] = ()
    # Nothing of the work is done yet: its cache went back to a snapshot, and is moving on from there.
    catching_up: bool = False
    prompt_scores: Sequence[Scores] = ()


class EngineInfo(msgspec.Struct, frozen=True):
    blocks: Blocks
    path: str  # "native", "llamacpp" or "transformers"
    quantization: str  # a name in `WEIGHT_FORMATS`, or a GGUF file's own, such as Q4_K_M
    precision: str  # equal for two engines that give the same numbers
    rewinds: bool  # whether a cache can drop its last positions
    cache: CacheShape
    dtype: str = "float32"  # of the hidden states that it computes and sends
    backward: CacheShape | None = None  # the least memory that `backward` needs; None if it cannot
    adapters: Adapters = ()
    divisible: bool = True  # False if the model runs only whole


class Engine(Protocol):
    """Runs any contiguous part of one span. It is called on one compute thread, unless noted."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def outage(self) -> str | None:
        """Why it can run nothing for now, while it tries to recover. Any thread may ask."""

    def new_cache(self, blocks: Blocks, adapter: str | None = None) -> Cache:
        """An empty cache, made at once on any thread. It takes memory only once it is used.

        All that enters it is computed with the `adapter` of that digest.
        """

    def copy_prefix(self, source: Cache, target: Cache, length: int) -> None:
        """Fill the empty `target` with the first `length` positions of `source`."""

    def truncate(self, cache: Cache, length: int) -> None:
        """Keep the first `length` positions and give back the memory of the rest."""

    def prepare(self, grammar: str, check: Check) -> Compiled:
        """Called on any other thread, since it is slow. Raises if the grammar cannot be followed."""

    def run(self, batch: Sequence[Work]) -> list[Outcome]:
        """One outcome for each work. Raises on malformed inputs and on values that are not finite.

        Like the two edits above, it may raise `EngineLost`.
        """

    def ample_backward_bytes(self, blocks: Blocks, tokens: int) -> int:
        """The budget with which `backward` is fastest. Any thread may ask."""

    def backward(
        self, blocks: Blocks, lengths: Sequence[int], hidden: Tensor, gradient: Tensor, budget: int
    ) -> Generator[None, None, Tensor]:
        """The gradient of `hidden`, which enters `blocks`, given that of their output. It keeps nothing.

        Both hold whole sequences of these `lengths`, one after another. It yields often, for other calls to
        run between, and stays within `budget` bytes. Raises as `run` does.
        """


class Text(Protocol):
    """The model's tokenizer and chat template. Safe to call from several threads."""

    def encode(self, text: str, *, first: bool) -> list[int]:
        """Only the `first` text of a session gets the model's start token, if it has one."""

    def encode_gap(self, prefix: str, suffix: str, *, first: bool) -> list[int]:
        """Asks for what lies between the two. Raises `InvalidRequest` if the model has no tokens for that."""

    def gap_ends(self) -> frozenset[int]:
        """The tokens that end such an answer, beside the usual ones."""

    def render_chat(self, messages: Sequence[ChatMessage], options: Options) -> tuple[str, ReplyForm]:
        """From the start token to the assistant's cue. Raises `InvalidRequest` if the template refuses."""

    def thinking(self) -> Thinking:
        """Slow at first, as it compiles the template."""

    def grammar(self, options: Options, form: ReplyForm, check: Check) -> str:
        """That of the schema and the tools. Raises `InvalidRequest` if it cannot be enforced."""

    def check_answer(self, grammar: str, answer: Sequence[int], check: Check) -> None:
        """Raises `InvalidRequest` unless the grammar is sound and can go on from `answer`."""

    def decode(self, ids: Sequence[int]) -> str:
        """Skips special tokens, and gives U+FFFD for an incomplete character."""

    def spell(self, ids: Sequence[int]) -> str:
        """Like `decode`, but with the special tokens written out."""

    def piece(self, token: int) -> bytes:
        """A token's own bytes, whatever stands round it."""
