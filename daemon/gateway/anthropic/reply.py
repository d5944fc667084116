"""The reply of `/v1/messages`: a list of blocks, each started, filled and stopped by events."""

import secrets
from collections.abc import Iterator, Sequence

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.anthropic.errors import error_body
from peerd.daemon.gateway.choices import Choice, arguments_of
from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.framing import EventStream
from peerd.protocol.requests.chat import CallArguments, CallStarted, Content, Part, Reasoning
from peerd.protocol.requests.events import Token

# Clients send it back with the reasoning, and some drop reasoning that has none.
_SIGNATURE = "peerd"
# The type of a part's delta, and the name of its text there.
_DELTAS = {
    Content: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    CallArguments: ("input_json_delta", "partial_json"),
}


class MessageReply:
    framing = EventStream()

    def __init__(self, model: str, max_tokens: int | None, *, shows_reasoning: bool) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._model, self._max_tokens, self._shows_reasoning = model, max_tokens, shows_reasoning
        self._blocks: list[tuple[Part, list[str]]] = []  # each one's first part, and its text
        self._started = False

    def opened(self, choices: Sequence[Choice]) -> list[Json]:
        """The first event counts the prompt's tokens, so it waits for the first of the answer."""
        return []

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterator[Json]:
        yield from self._start(choice)
        for part in parts:
            if isinstance(part, Reasoning) and not self._shows_reasoning:
                continue
            goes_on = self._blocks and type(self._blocks[-1][0]) is type(part)
            if isinstance(part, CallStarted) or not (goes_on or isinstance(part, CallArguments)):
                yield from self._start_block(part)
            if not isinstance(part, CallStarted):
                self._blocks[-1][1].append(part.text)
                kind, name = _DELTAS[type(part)]
                yield self._about_block("delta", delta={"type": kind, name: part.text})

    def finished(self, choice: Choice) -> Iterator[Json]:
        yield from self._start(choice)
        if not self._blocks:
            yield from self._start_block(Content(""))
        yield from self._stop_block()

    def closed(self, choices: Sequence[Choice]) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(choices[0]), "usage": _usage(choices[0])}
        yield {"type": "message_stop"}

    def failed(self, error: ApiError) -> list[Json]:
        return [error_body(error)]

    def whole(self, choices: Sequence[Choice]) -> Json:
        content = [_block(first, "".join(pieces)) for first, pieces in self._blocks]
        return self._message(choices[0], content) | self._ending(choices[0])

    def _message(self, choice: Choice, content: list[Json]) -> Json:
        unended = {"stop_reason": None, "stop_sequence": None}
        return self._head | {"model": self._model, "content": content, "usage": _usage(choice)} | unended

    def _start(self, choice: Choice) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message(choice, [])}

    def _start_block(self, first: Part) -> Iterator[Json]:
        if self._blocks:
            yield from self._stop_block()
        self._blocks.append((first, []))
        yield self._about_block("start", content_block=_block(first, ""))

    def _stop_block(self) -> Iterator[Json]:
        if isinstance(self._blocks[-1][0], Reasoning):
            yield self._about_block("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._about_block("stop")

    def _about_block(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}

    def _ending(self, choice: Choice) -> Json:
        assert choice.done is not None
        stop_string = choice.done.stop_string
        reason = "tool_use" if choice.finish_reason == "tool_calls" else "end_turn"
        if choice.finish_reason == "length":
            reason = "max_tokens" if len(choice.ids) == self._max_tokens else "model_context_window_exceeded"
        elif stop_string is not None and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        return {"stop_reason": reason, "stop_sequence": None}


def _block(first: Part, text: str) -> Json:
    if isinstance(first, CallStarted):
        return {"type": "tool_use", "id": first.id, "name": first.name, "input": arguments_of(text)}
    if isinstance(first, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _usage(choice: Choice) -> Json:
    """Here the input tokens leave out those from a cache."""
    cached = choice.done.cached_tokens if choice.done else 0
    return {
        "input_tokens": len(choice.prompt) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(choice.ids),
    }
