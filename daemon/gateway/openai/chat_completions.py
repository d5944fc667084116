"""`/v1/chat/completions`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.choices import Choice, plan_calls
from peerd.daemon.gateway.error_bodies import invalid, unsupported
from peerd.daemon.gateway.logprobs import encode_logprobs
from peerd.daemon.gateway.openai.chunks import ChunkedReply
from peerd.daemon.gateway.openai.fields import (
    ChatFields,
    Choices,
    MessageContent,
    TokenLimit,
    Verbosity,
    function_of,
    schema_options,
)
from peerd.protocol.requests.chat import (
    CallArguments,
    CallStarted,
    ChatMessage,
    Content,
    Part,
    Reasoning,
    Thinking,
    ToolCall,
)
from peerd.protocol.requests.events import Token
from peerd.protocol.requests.structures import text_of
from peerd.protocol.text.replies import message_of
from peerd.protocol.wire.messages import Generate


class _Called(msgspec.Struct):
    name: str
    arguments: str | None = None


class _Call(msgspec.Struct):
    id: str
    function: _Called


class _Message(msgspec.Struct):
    """Other fields pass, because clients send replies back with their own notes in them."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MessageContent | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None
    images: Any = None
    prefix: Any = None

    def checked(self, path: str) -> ChatMessage:
        for name in ("audio", "function_call", "images", "prefix"):
            if getattr(self, name):
                raise unsupported(f"{path}.{name}", "a message may hold only text and tool_calls")
        if self.content is None and self.role != "assistant":
            raise invalid(f"{path}.content", f"{path}.content is missing")
        calls = [ToolCall(c.id, c.function.name, c.function.arguments or "{}") for c in self.tool_calls or ()]
        return ChatMessage(
            self.role,
            text_of(self.content or self.refusal, f"{path}.content"),
            self.name,
            self.reasoning_content or self.reasoning,
            tuple(calls),
            self.tool_call_id,
        )


class _Schema(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema: dict[str, Any] | None = None


class _ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class ChatRequest(ChatFields, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "audio": (),
        "best_of": (1,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    renamed: ClassVar[Mapping[str, str]] = {"json_schema": "response_format"}

    messages: list[_Message]
    n: Choices = 1
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    response_format: _ResponseFormat = msgspec.field(default_factory=_ResponseFormat)
    reasoning_effort: str | None = None
    verbosity: Verbosity | None = None

    def calls(self, selection: dict[str, Any], thinking: Thinking) -> list[Generate]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs `logprobs: true`")
        form = self.response_format
        schema = form.json_schema.schema if form.json_schema else None
        tools = [function_of(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]
        options = (
            self.sampling_options(self.max_completion_tokens or self.max_tokens)
            | self.tool_options(tools, self.tool_choice)
            | self.template_options(thinking, self.reasoning_effort, "reasoning_effort")
            | schema_options(form.type, schema, "response_format.json_schema.schema")
            | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
        )
        messages = [message.checked(f"messages[{index}]") for index, message in enumerate(self.messages)]
        return plan_calls(options | selection, self.n, messages=messages)

    def reply(self, model: str) -> "ChatReply":
        return ChatReply(self, model)


class ChatReply(ChunkedReply):
    def __init__(self, request: ChatRequest, model: str) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__("chatcmpl", kind, model, request.n, request.stream_options)
        self._scores = request.logprobs

    def opened(self, choices: Sequence[Choice]) -> Iterable[Json]:
        return [self._delta(choice, {"role": "assistant", "content": ""}) for choice in choices]

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterable[Json]:
        deltas = [_delta_of(part) for part in parts] or ([{}] if scored else [])
        return [self._delta(choice, delta, [] if index else scored) for index, delta in enumerate(deltas)]

    def finished(self, choice: Choice) -> Iterable[Json]:
        return [self._delta(choice, {}, finish=choice.finish_reason)]

    def whole(self, choices: Sequence[Choice]) -> Json:
        described = [
            {
                "index": choice.index,
                "message": _message_of(choice.parts),
                "logprobs": _logprobs(choice.scored) if self._scores else None,
                "finish_reason": choice.finish_reason,
            }
            for choice in choices
        ]
        return self.with_usage(described, choices)

    def _delta(
        self, choice: Choice, delta: Json, scored: Sequence[Token] = (), finish: str | None = None
    ) -> Json:
        scores = _logprobs(scored) if scored else None
        return self.chunk(
            {"index": choice.index, "delta": delta, "logprobs": scores, "finish_reason": finish}
        )


def _logprobs(scored: Sequence[Token]) -> Json:
    return {"content": encode_logprobs(scored), "refusal": None}


def _reasoning(text: str) -> Json:
    """Clients are divided over the field's name."""
    return {"reasoning_content": text, "reasoning": text}


def _call(call: CallStarted | ToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _delta_of(part: Part) -> Json:
    match part:
        case Content(text):
            return {"content": text}
        case Reasoning(text):
            return _reasoning(text)
        case CallStarted(index):
            return {"tool_calls": [{"index": index} | _call(part, "")]}
        case CallArguments(index, text):
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}


def _message_of(parts: list[Part]) -> Json:
    said = message_of(parts)
    message: Json = {"role": "assistant", "content": said.content, "refusal": None}
    if said.reasoning:
        message |= _reasoning(said.reasoning)
    if said.tool_calls:
        calls = [_call(call, call.arguments) for call in said.tool_calls]
        message |= {"content": said.content or None, "tool_calls": calls}
    return message
