"""`/v1/completions`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import Choice, ceiling, plan_calls
from peerd.daemon.gateway.error_bodies import unsupported
from peerd.daemon.gateway.logprobs import describe_logprobs
from peerd.daemon.gateway.openai.chunks import ChunkedReply
from peerd.daemon.gateway.openai.fields import Choices, Fields, Rivals, TokenLimit
from peerd.protocol.requests.chat import Content, Part, Thinking
from peerd.protocol.requests.events import Token
from peerd.protocol.wire.messages import Generate


class CompletionRequest(Fields, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "response_format": ({"type": "text"},),
        "suffix": ("",),
    }

    prompt: str | list[Any]
    n: Choices = 1
    best_of: int = 1
    max_tokens: TokenLimit = 16  # OpenAI's default, for this endpoint alone
    max_completion_tokens: TokenLimit | None = None
    logprobs: Rivals | None = None

    def calls(self, selection: dict[str, Any], _: Thinking) -> list[Generate]:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "answers are not ranked. Ask for n of them, with logprobs")
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        options = self.sampling_options() | ceiling(self.max_completion_tokens or self.max_tokens)
        options |= {"logprobs": self.logprobs} | selection
        return plan_calls(options, self.n, self.prompt if several else [self.prompt])

    def reply(self, model: str) -> "CompletionReply":
        return CompletionReply(self, model)


class CompletionReply(ChunkedReply):
    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__("cmpl", "text_completion", model, request.n, request.stream_options)
        self._scores = request.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def opened(self, choices: Sequence[Choice]) -> Iterable[Json]:
        return []

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterable[Json]:
        described = self._describe(choice, parts, scored, self._offsets[choice.index])
        self._offsets[choice.index] += len(described["text"])
        return [self.chunk(described)] if parts or scored else []

    def finished(self, choice: Choice) -> Iterable[Json]:
        return [self.chunk(self._describe(choice, [], []))]

    def whole(self, choices: Sequence[Choice]) -> Json:
        return self.with_usage([self._describe(each, each.parts, each.scored) for each in choices], choices)

    def _describe(self, choice: Choice, parts: list[Part], scored: list[Token], offset: int = 0) -> Json:
        return {
            "index": choice.index,
            "text": "".join(part.text for part in parts if isinstance(part, Content)),
            "logprobs": _logprobs(scored, offset) if self._scores else None,
            "finish_reason": choice.finish_reason if choice.done else None,
        }


def _logprobs(scored: list[Token], offset: int) -> Json:
    scores = list(describe_logprobs(scored))
    return {
        "tokens": [score["token"] for score in scores],
        "token_logprobs": [score["logprob"] for score in scores],
        "top_logprobs": [
            {s["token"]: s["logprob"] for s in (*each["top_logprobs"], each)} for each in scores
        ],
        "text_offset": list(accumulate((len(token.text) for token in scored), initial=offset))[:-1],
    }
