"""Log-probabilities, in the shape that the dialects share."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from peerd.protocol.requests.events import Logprob, Token

_IMPOSSIBLE = -9999.0  # OpenAI's figure, since JSON has no infinity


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
