"""The reply of `/v1/responses`: a list of items, each announced, filled and closed by events."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import msgspec

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import Choice, count_usage
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.framing import EventStream
from peerd.daemon.gateway.logprobs import encode_logprobs
from peerd.daemon.gateway.openai.errors import error_body
from peerd.protocol.requests.chat import CallArguments, CallStarted, Content, Part, Reasoning
from peerd.protocol.requests.events import Token

# For the part that opens an item: the prefix of the item's id, and the name of its text in events.
_KINDS = {
    Content: ("msg", "output_text"),
    Reasoning: ("rs", "reasoning_text"),
    CallStarted: ("fc", "function_call_arguments"),
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


@dataclass
class _Item:
    first: Part
    index: int
    id: str
    subject: str
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def place(self) -> Json:
        inner = {} if isinstance(self.first, CallStarted) else {"content_index": 0}
        return {"item_id": self.id, "output_index": self.index} | inner

    def part(self) -> Json:
        extras = (
            {"annotations": [], "logprobs": list(self.logprobs)} if isinstance(self.first, Content) else {}
        )
        return {"type": self.subject, "text": self.text} | extras

    def describe(self) -> Json:
        head: Json = {"id": self.id, "status": self.status}
        if isinstance(self.first, CallStarted):
            call = {"call_id": self.first.id, "name": self.first.name, "arguments": self.text}
            return head | {"type": "function_call"} | call
        content = [] if self.status == "in_progress" else [self.part()]
        if isinstance(self.first, Reasoning):
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}


class ResponseReply:
    framing = EventStream()

    def __init__(self, repeated: Json) -> None:
        """`repeated` holds the request's fields that a response carries too."""
        self._head = repeated | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            "usage": None,
        }
        self._numbers = count()
        self._items: list[_Item] = []
        self._unplaced: list[Token] = []  # scored tokens whose text is still held back

    def opened(self, choices: Sequence[Choice]) -> Iterator[Json]:
        yield self._event("created", {"response": self._response("in_progress")})
        yield self._event("in_progress", {"response": self._response("in_progress")})

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterator[Json]:
        self._unplaced += scored
        for part in parts:
            goes_on = self._items and type(self._items[-1].first) is type(part)
            if isinstance(part, CallStarted) or not (goes_on or isinstance(part, CallArguments)):
                yield from self._open(part)
            if not isinstance(part, CallStarted):
                yield self._fill(self._items[-1], part.text)
            self._unplaced = []

    def finished(self, choice: Choice) -> Iterator[Json]:
        if not self._items:
            yield from self._open(Content(""))
        self._items[-1].logprobs += encode_logprobs(self._unplaced)
        yield from self._close(_status_of(choice))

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
            "completed_at": int(time.time()) if status == "completed" else None,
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

    def _open(self, part: Part) -> Iterator[Json]:
        if self._items:
            yield from self._close("completed")
        prefix, subject = _KINDS[type(part)]
        item = _Item(part, len(self._items), f"{prefix}_{secrets.token_hex(12)}", subject)
        self._items.append(item)
        yield self._event("output_item.added", {"output_index": item.index, "item": item.describe()})
        if not isinstance(part, CallStarted):
            yield self._event("content_part.added", item.place | {"part": item.part()})

    def _fill(self, item: _Item, text: str) -> Json:
        item.pieces.append(text)
        fields: Json = item.place | {"delta": text}
        if isinstance(item.first, Content):
            fields["logprobs"] = encode_logprobs(self._unplaced)
            item.logprobs += fields["logprobs"]
        return self._event(f"{item.subject}.delta", fields)

    def _close(self, status: str) -> Iterator[Json]:
        item = self._items[-1]
        item.status = status
        if isinstance(item.first, CallStarted):
            call = {"name": item.first.name, "arguments": item.text}
            yield self._event(f"{item.subject}.done", item.place | call)
        else:
            scores = {"logprobs": item.logprobs} if isinstance(item.first, Content) else {}
            yield self._event(f"{item.subject}.done", item.place | {"text": item.text} | scores)
            yield self._event("content_part.done", item.place | {"part": item.part()})
        yield self._event("output_item.done", {"output_index": item.index, "item": item.describe()})


def _status_of(choice: Choice) -> str:
    return "incomplete" if choice.finish_reason == "length" else "completed"
