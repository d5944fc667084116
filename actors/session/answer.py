"""Applies the stop rules to sampled tokens and gives each its text."""

from peerd.actors.session.prompt_scores import logprobs_of
from peerd.protocol import limits
from peerd.protocol.engine import Text
from peerd.protocol.errors import ClosedLeg
from peerd.protocol.model import Ban, ModelInfo, Scores
from peerd.protocol.requests.chat import Prepared
from peerd.protocol.requests.events import Done, FinishReason, Token
from peerd.protocol.text.streaming import TextStream
from peerd.protocol.wire.messages import Generate


class Answer:
    def __init__(self, request: Generate, prepared: Prepared, text: Text, model: ModelInfo) -> None:
        options, prompt = request.options, prepared.ids
        self.tokens = request.history + prompt
        self.prompt_tokens = len(self.tokens)
        self.start = self.prompt_tokens - (
            0 if prompt else request.answered
        )  # it may have begun in an earlier call
        self.finish: FinishReason | None = "length" if options.max_new_tokens == 0 else None
        ends = model.end_tokens | text.gap_ends() if options.suffix else model.end_tokens
        self._end_tokens = frozenset(options.stop_token_ids).union(() if options.ignore_eos else ends)
        self._min_new_tokens = (
            model.min_new_tokens if options.min_new_tokens is None else options.min_new_tokens
        )
        self._asked_stops = options.stop
        self._goes_on = request.max_length is not None
        self._max_new_tokens = options.max_new_tokens
        self._token_ceiling = options.token_ceiling or limits.PROMPT_TOKENS
        self._text = text
        self.ceiling = 0  # the length that the session may reach, once it has a route
        carried = (0, 0) if prompt else (request.unsettled, request.shown)
        self._stream = TextStream(
            text.decode,
            self.tokens,
            options.stop or (() if options.ignore_eos else model.stops),
            *carried,
            spell=text.spell,
            form=prepared.form if prompt else request.form,
            answered=self.prompt_tokens - self.start,
        )
        self._pieces: list[str] = []
        self._guessed = self.accepted = 0
        self.steps_ahead = 0  # that were of use

    @property
    def completion_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def limit(self) -> int:
        """The length at which this call ends."""
        limit = self.ceiling if self._max_new_tokens is None else self.prompt_tokens + self._max_new_tokens
        return min(limit, self.prompt_tokens + self._token_ceiling)

    @property
    def bans(self) -> tuple[Ban, ...]:
        """What keeps it from ending too early."""
        ends = tuple(sorted(self._end_tokens))
        return (Ban(ends, self._min_new_tokens),) if ends and self._min_new_tokens else ()

    def count_guesses(self, sent: int, accepted: int, *, ahead: bool) -> None:
        self._guessed += sent
        self.accepted += accepted
        self.steps_ahead += ahead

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
            text += self._stream.end(self.finish, token if ended else None)
            self.finish = "stop" if self._stream.stopped else self.finish
        self._pieces.append(text)
        own, top = logprobs_of(token, scores, self._text) if scores else (None, ())
        return Token(token, text, self._stream.holding, self.finish, own, top, self._stop_string)

    @property
    def _stop_string(self) -> str | None:
        """The checkpoint's own stop strings count as end tokens."""
        return self._stream.stop_string if self._asked_stops else None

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
            self._stream.held_back,
            self._guessed,
            self.accepted,
            self._stop_string,
        )
