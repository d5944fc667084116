"""Turns the last leg's scores of a prompt into events, with each position once on any number of routes."""

from collections.abc import Callable, Sequence

from peerd.protocol import limits
from peerd.protocol.engine import Text
from peerd.protocol.errors import TooLong
from peerd.protocol.model import Scores, Scoring
from peerd.protocol.requests.events import Logprob, PromptScores, Token
from peerd.protocol.text.streaming import Detokenizer

_RUN_UP_TOKENS = 16  # enough to find where a character begins


def logprobs_of(token: int, scores: Scores, text: Text) -> tuple[Logprob, tuple[Logprob, ...]]:
    own, *top = (Logprob(*pair, text.piece(pair[0])) for pair in [(token, scores.sampled), *scores.likeliest])
    return own, tuple(top)


class PromptScorer:
    def __init__(
        self, tokens: list[int], start: int, rivals: int, text: Text, send: Callable[[PromptScores], None]
    ) -> None:
        """Scores `tokens` from `start` to their present end."""
        if (count := (len(tokens) - start) * (1 + rivals)) > limits.PROMPT_LOGPROBS:
            raise TooLong(
                f"prompt_logprobs asks for {count:,} numbers, and the limit is {limits.PROMPT_LOGPROBS:,}; "
                "ask for fewer rivals, or shorten the prompt"
            )
        self.position = start  # the first that the caller lacks
        self._tokens, self._end, self._rivals = tokens, len(tokens), rivals
        self._text, self._send = text, send
        # The start token that a tokenizer adds is no part of the prompt's text.
        self._unwritten = int(tokens[:1] == text.encode("", first=True)[:1])
        run_up = max(self._unwritten, start - _RUN_UP_TOKENS)
        self._detokenizer = Detokenizer(text.spell, tokens[self._unwritten : run_up])
        for token in tokens[run_up:start]:
            self._detokenizer.push(token)

    @property
    def pending(self) -> bool:
        return self.position < self._end

    @property
    def scoring(self) -> Scoring | None:
        """What is left for the next route."""
        return Scoring(max(1, self.position), self._end, self._rivals) if self.pending else None

    def add(self, end: int, scores: Sequence[Scores]) -> bool:
        """Takes those of the step that ends there. False if they are not the ones that were due."""
        positions = range(self.position, min(end, self._end))
        due: list[Scores | None] = [None] * (0 in positions)
        due += scores
        if len(due) != len(positions):
            return False
        if positions:
            tokens = [self._token(*pair) for pair in zip(positions, due, strict=True)]
            self._send(PromptScores(self.position, tokens))
            self.position = positions.stop
        return True

    def _token(self, position: int, scores: Scores | None) -> Token:
        token = self._tokens[position]
        text = "" if position < self._unwritten else self._detokenizer.push(token)
        if position == self._end - 1:
            text += self._detokenizer.incomplete
        own, top = logprobs_of(token, scores, self._text) if scores else (None, ())
        return Token(token, text, logprob=own, top_logprobs=top)
