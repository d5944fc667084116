"""The reply of `/v1/responses`: a list of items, each announced, filled and closed by events."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

import msgspec

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import Choice, count_usage
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.framing import EventStream
from peerd.daemon.gateway.logprobs import encode_logprobs
from peerd.daemon.gateway.openai.errors import error_body
from peerd.daemon.gateway.openai.response_items import Item
from peerd.daemon.gateway.openai.response_output import Events, Output, Wishes, output_for
from peerd.protocol.requests.chat import CallArguments, CallStarted, Content, Part
from peerd.protocol.requests.events import Token

_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}

Keep = Callable[[str, bytes, Mapping[str, Item]], None]  # takes a response's id, its body and its output


class ResponseReply:
    framing = EventStream()

    def __init__(self, repeated: Json, wishes: Wishes, keep: Keep | None) -> None:
        """`repeated` holds the request's fields that a response carries too."""
        self._head: Json = repeated | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            "incomplete_details": None,
            "truncation": "disabled",
            "usage": None,
        }
        self._wishes, self._keep = wishes, keep
        self._numbers = count()
        self._items: list[Output] = []
        self._opener: Part | None = None  # of the last item
        self._unplaced: list[Token] = []  # scored tokens whose text is still held back

    def opened(self, choices: Sequence[Choice]) -> Iterator[Json]:
        yield self._event("created", {"response": self._response("in_progress")})
        yield self._event("in_progress", {"response": self._response("in_progress")})

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterator[Json]:
        self._unplaced += scored
        for part in parts:
            goes_on = type(self._opener) is type(part)
            if isinstance(part, CallStarted) or not (goes_on or isinstance(part, CallArguments)):
                yield from self._open(part)
            if not isinstance(part, CallStarted):
                yield from self._numbered(self._items[-1].fill(part.text, encode_logprobs(self._unplaced)))
            self._unplaced = []

    def finished(self, choice: Choice) -> Iterator[Json]:
        if not self._items:
            yield from self._open(Content(""))
        self._items[-1].logprobs += encode_logprobs(self._unplaced)
        yield from self._close(_status_of(choice))
        self._head["completed_at"] = int(time.time()) if _status_of(choice) == "completed" else None
        if self._keep:
            output = {item.id: Item(item.message()) for item in self._items}
            self._keep(self._head["id"], msgspec.json.encode(self.whole([choice])), output)

    def closed(self, choices: Sequence[Choice]) -> Iterator[Json]:
        yield self._event(_status_of(choices[0]), {"response": self.whole(choices)})

    def failed(self, error: ApiError) -> Iterator[Json]:
        # The specification has the fields at the top, but the official clients raise only for `error`.
        fields = {"code": error.code, "message": error.message, "param": error.param} | error_body(error)
        yield {"type": "error", "sequence_number": next(self._numbers)} | fields
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        cause = {"code": _FAILURE_CODES.get(error.status, "server_error"), "message": error.message}
        yield self._event("failed", {"response": self._response("failed") | {"error": cause}})

    def whole(self, choices: Sequence[Choice]) -> Json:
        usage, status = count_usage(choices), _status_of(choices[0])
        return self._response(status) | {
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": [item.describe() for item in self._items]}

    def _event(self, name: str, fields: Json) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields

    def _numbered(self, events: Events) -> Iterator[Json]:
        return (self._event(name, fields) for name, fields in events)

    def _open(self, part: Part) -> Iterator[Json]:
        if self._items:
            yield from self._close("completed")
        item, self._opener = output_for(part, len(self._items), self._wishes), part
        self._items.append(item)
        yield self._event("output_item.added", {"output_index": item.index, "item": item.describe()})
        yield from self._numbered(item.opened())

    def _close(self, status: str) -> Iterator[Json]:
        item = self._items[-1]
        item.status = status
        yield from self._numbered(item.closed())
        yield self._event("output_item.done", {"output_index": item.index, "item": item.describe()})


def _status_of(choice: Choice) -> str:
    return "incomplete" if choice.finish_reason == "length" else "completed"
