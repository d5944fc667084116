"""Token counts and log-probabilities, as the endpoints report them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from peerd.daemon.gateway.choices import Choice
from peerd.protocol.requests.events import Logprob, Token

_IMPOSSIBLE = -9999.0  # OpenAI's figure, since JSON has no infinity


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int


def count_usage(choices: Sequence[Choice], per_prompt: int = 1) -> Usage:
    """A prompt counts once, however many choices it has."""
    endings = [choice.done for choice in choices if choice.done]
    prompts = [endings[start : start + per_prompt] for start in range(0, len(endings), per_prompt)]
    return Usage(
        sum(group[0].prompt_tokens for group in prompts),
        sum(min(done.cached_tokens for done in group) for group in prompts),
        sum(done.completion_tokens for done in endings),
        sum(choice.reasoning_tokens for choice in choices),
    )


def describe_logprob(score: Logprob) -> dict[str, Any]:
    return {
        "token": score.piece.decode(errors="backslashreplace"),
        "logprob": max(score.logprob, _IMPOSSIBLE),
        "bytes": list(score.piece),
    }


def describe_logprobs(tokens: Sequence[Token]) -> Iterator[dict[str, Any]]:
    return (
        describe_logprob(token.logprob) | {"top_logprobs": list(map(describe_logprob, token.top_logprobs))}
        for token in tokens
        if token.logprob
    )


def encode_logprobs(tokens: Sequence[Token]) -> list[msgspec.Raw]:
    """One by one, since encoding a long reply's in one call would hold the GIL throughout."""
    return [msgspec.Raw(msgspec.json.encode(each)) for each in describe_logprobs(tokens)]
