"""`/v1/completions`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Annotated, Any, ClassVar

import msgspec

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import Choice, plan_calls
from peerd.daemon.gateway.error_bodies import invalid, unsupported
from peerd.daemon.gateway.logprobs import describe_logprob
from peerd.daemon.gateway.openai.chunks import ChunkedReply
from peerd.daemon.gateway.openai.fields import Choices, Fields, Rivals
from peerd.protocol.requests.chat import Content, Part, Thinking
from peerd.protocol.requests.events import Token
from peerd.protocol.wire.messages import Generate

_USUAL_TOKENS = 16  # OpenAI's default, for this endpoint alone

_TokenLimit = Annotated[int, msgspec.Meta(ge=0)]


class CompletionRequest(Fields, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {"response_format": ({"type": "text"},)}
    renamed: ClassVar[Mapping[str, str]] = {"prompt_logprobs": "echo"}

    prompt: str | list[Any]
    suffix: str = ""
    echo: bool = False
    n: Choices = 1
    best_of: int = 1
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    logprobs: Rivals | None = None

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return list(self.prompt) if several else [self.prompt]

    @property
    def echoes_as_given(self) -> bool:
        """Otherwise an echo comes from the session, which spells out the prompt as it scores it."""
        return self.echo and self.logprobs is None and all(isinstance(each, str) for each in self.prompts)

    def calls(self, selection: dict[str, Any], _: Thinking) -> list[Generate]:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "answers are not ranked. Ask for n of them, with logprobs")
        if self.echo and self.suffix:
            raise invalid("echo", "echo cannot be combined with suffix; leave one out")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        options = self.sampling_options(limit or None) | {
            "logprobs": self.logprobs,
            "suffix": self.suffix or None,
        }
        if limit == 0:
            options |= {"max_new_tokens": 0, "token_ceiling": None}
        else:
            options.setdefault("token_ceiling", _USUAL_TOKENS)
        if self.echo and not self.echoes_as_given:
            options["prompt_logprobs"] = self.logprobs or 0
        return plan_calls(options | selection, self.n, self.prompts)

    def reply(self, model: str) -> "CompletionReply":
        return CompletionReply(self, model)


class CompletionReply(ChunkedReply):
    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__("cmpl", "text_completion", model, request.n, request.stream_options)
        self._scores = request.logprobs is not None
        self._offsets: Counter[int] = Counter()
        prompts = request.prompts if request.echoes_as_given else []
        self._echoes: list[Part] = [Content(prompt) for prompt in prompts for _ in range(request.n)]

    def opened(self, choices: Sequence[Choice]) -> Iterable[Json]:
        return [self.chunk(self._describe(choices[at], [echo], [])) for at, echo in enumerate(self._echoes)]

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterable[Json]:
        described = self._describe(choice, parts, scored, self._offsets[choice.index])
        self._offsets[choice.index] += len(described["text"])
        return [self.chunk(described)] if parts or scored else []

    def finished(self, choice: Choice) -> Iterable[Json]:
        return [self.chunk(self._describe(choice, [], []))]

    def whole(self, choices: Sequence[Choice]) -> Json:
        described = [
            self._describe(choice, self._echoes[at : at + 1] + choice.parts, choice.scored)
            for at, choice in enumerate(choices)
        ]
        return self.with_usage(described, choices)

    def _describe(self, choice: Choice, parts: list[Part], scored: list[Token], offset: int = 0) -> Json:
        return {
            "index": choice.index,
            "text": "".join(part.text for part in parts if isinstance(part, Content)),
            "logprobs": _logprobs(scored, offset) if self._scores else None,
            "finish_reason": choice.finish_reason if choice.done else None,
        }


def _logprobs(scored: list[Token], offset: int) -> Json:
    """A prompt's first token has no score, since nothing predicts it."""
    scores = [describe_logprob(token.logprob) if token.logprob else {"token": token.text} for token in scored]
    return {
        "tokens": [score["token"] for score in scores],
        "token_logprobs": [score.get("logprob") for score in scores],
        "top_logprobs": list(map(_rivals, scored)),
        "text_offset": list(accumulate((len(token.text) for token in scored), initial=offset))[:-1],
    }


def _rivals(token: Token) -> dict[str, float] | None:
    if token.logprob is None:
        return None
    scores = map(describe_logprob, (*token.top_logprobs, token.logprob))
    return {score["token"]: score["logprob"] for score in scores}
