"""Applies the stop rules to sampled tokens and gives each its text."""

from peerd.protocol import limits
from peerd.protocol.engine import Text
from peerd.protocol.errors import ClosedLeg
from peerd.protocol.model import Scores
from peerd.protocol.requests.events import Done, FinishReason, Logprob, Token
from peerd.protocol.text.streaming import TextStream
from peerd.protocol.wire.messages import Generate


class Answer:
    def __init__(self, request: Generate, prompt: list[int], text: Text, end_tokens: frozenset[int]) -> None:
        options = request.options
        self.tokens = request.history + prompt
        self.prompt_tokens = len(self.tokens)
        self.start = self.prompt_tokens - (
            0 if prompt else request.answered
        )  # it may have begun in an earlier call
        self.finish: FinishReason | None = "length" if options.max_new_tokens == 0 else None
        self._end_tokens = frozenset() if options.ignore_eos else end_tokens
        self._goes_on = request.max_length is not None
        self._max_new_tokens = options.max_new_tokens
        self._token_ceiling = options.token_ceiling or limits.PROMPT_TOKENS
        self._piece = text.piece
        self.ceiling = 0  # the length that the session may reach, once it has a route
        carried = (0, 0) if prompt else (request.unsettled, request.shown)
        self._stream = TextStream(text.decode, self.tokens, options.stop, *carried)
        self._pieces: list[str] = []
        self._flushed = False
        self._guessed = self.accepted = 0

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def limit(self) -> int:
        """The length at which this call ends."""
        limit = self.ceiling if self._max_new_tokens is None else self.prompt_tokens + self._max_new_tokens
        return min(limit, self.prompt_tokens + self._token_ceiling)

    def count_guesses(self, sent: int, accepted: int) -> None:
        self._guessed += sent
        self.accepted += accepted

    def add(self, token: int, scores: Scores | None = None) -> Token:
        self.tokens.append(token)
        ended = token in self._end_tokens
        text = "" if ended else self._stream.push(token)
        if ended or self._stream.stopped:
            self.finish = "stop"
        elif len(self.tokens) >= self.limit:
            self.finish = "length"
        # A session's next call may complete the character or the stop string.
        may_go_on = self._goes_on and self.finish == "length" and len(self.tokens) < self.ceiling
        if self.finish and not may_go_on:
            text += self._stream.held_back
            self._flushed = True
        self._pieces.append(text)
        if scores is None:
            return Token(token, text, bool(self._held_back), self.finish)
        own, *top = (
            Logprob(*pair, self._piece(pair[0])) for pair in [(token, scores.sampled), *scores.likeliest]
        )
        return Token(token, text, bool(self._held_back), self.finish, own, tuple(top))

    @property
    def _held_back(self) -> str:
        return "" if self._flushed else self._stream.held_back

    def done(self, closed: list[ClosedLeg], cached_tokens: int) -> Done:
        assert self.finish is not None
        text = "".join(self._pieces)
        return Done(
            self.finish,
            text,
            self.prompt_tokens,
            self.completion_tokens,
            closed,
            cached_tokens,
            self._held_back,
            self._guessed,
            self.accepted,
        )
