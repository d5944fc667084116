"""What the replies of chat and of plain completions share: a list of choices, and the usage."""

import secrets
import time
from collections.abc import Iterable, Sequence

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import Choice, count_usage
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.framing import EventStream
from peerd.daemon.gateway.openai.errors import error_body
from peerd.daemon.gateway.openai.fields import StreamOptions


class ChunkedReply:
    framing = EventStream(last_line=b"data: [DONE]\n\n")

    def __init__(self, prefix: str, kind: str, model: str, per_prompt: int, stream: StreamOptions) -> None:
        identity = f"{prefix}-{secrets.token_hex(12)}"
        self._head: Json = {"id": identity, "object": kind, "created": int(time.time()), "model": model}
        self._per_prompt = per_prompt
        self._streams_usage = stream.include_usage
        if stream.include_usage:
            self._head["usage"] = None

    def chunk(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]}

    def with_usage(self, described: list[Json], choices: Sequence[Choice]) -> Json:
        usage = count_usage(choices, self._per_prompt)
        return self._head | {
            "choices": described,
            "usage": {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            },
        }

    def closed(self, choices: Sequence[Choice]) -> Iterable[Json]:
        return [self.with_usage([], choices)] if self._streams_usage else []

    def failed(self, error: ApiError) -> Iterable[Json]:
        return [error_body(error)]
