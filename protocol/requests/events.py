"""What a request reports as it runs. `swarmctl generate --json` prints these as they are."""

from typing import Literal

import msgspec

from peerd.protocol.errors import ClosedLeg, SwarmError, error_for

FinishReason = Literal["stop", "length"]


class RouteLeg(msgspec.Struct, frozen=True):
    peer: str
    start: int
    end: int
    quantization: str = "none"
    cached: int = 0  # how many of the session's tokens the leg already held
    name: str | None = None  # of its peer


class Route(msgspec.Struct, frozen=True, tag="route"):
    """Comes before the prompt is run, and again after each re-route."""

    session: str
    legs: list[RouteLeg]


class Waiting(msgspec.Struct, frozen=True, tag="waiting"):
    """Why a request has no route yet, in words for its user. It comes again when the reason changes."""

    reason: str


class Progress(msgspec.Struct, frozen=True, tag="progress"):
    """Counts prompt tokens."""

    done: int
    total: int


class Logprob(msgspec.Struct, frozen=True):
    id: int
    logprob: float
    piece: bytes  # which may be part of a character


class Token(msgspec.Struct, frozen=True, tag="token", omit_defaults=True):
    id: int
    text: str
    holding: bool = False  # some text is held back: part of a character or of a possible stop string
    finish: FinishReason | None = None  # set on the last token
    logprob: Logprob | None = None  # only if the request asked
    top_logprobs: tuple[Logprob, ...] = ()
    stop_string: str | None = None  # on the last token, since its entry may be lost before `Done`


class PromptScores(msgspec.Struct, frozen=True, tag="prompt_scores"):
    """The prompt's tokens from `position` on, if `prompt_logprobs` asked. Each comes once, before any answer.

    Their texts join to the prompt's. Position 0 has no `logprob`, since nothing predicts it.
    """

    position: int
    tokens: list[Token]


class Done(msgspec.Struct, frozen=True, tag="done", omit_defaults=True):
    finish_reason: FinishReason
    text: str
    prompt_tokens: int
    completion_tokens: int
    closed: list[ClosedLeg]
    cached_tokens: int = 0  # prompt tokens that no leg had to compute
    held_back: str = ""  # only in a session: text that waits for the call that goes on
    guessed_tokens: int = 0  # sent ahead as guesses
    accepted_tokens: int = 0  # the guesses that were right
    stop_string: str | None = None  # the one that ended the answer


class Error(msgspec.Struct, frozen=True, tag="error"):
    code: str
    message: str
    closed: list[ClosedLeg]

    @classmethod
    def of(cls, error: SwarmError) -> "Error":
        return cls(error.code, error.message, error.closed)

    def exception(self) -> SwarmError:
        return error_for(self.code, self.message, self.closed)


Event = Waiting | Route | Progress | PromptScores | Token | Done | Error
