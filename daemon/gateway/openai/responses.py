"""A request to `/v1/responses`. Nothing is stored, so each one carries its whole conversation."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from peerd.daemon.gateway.choices import ceiling, plan_calls
from peerd.daemon.gateway.error_bodies import unsupported
from peerd.daemon.gateway.openai.fields import (
    ChatFields,
    Format,
    MessageContent,
    TokenLimit,
    schema_options,
)
from peerd.daemon.gateway.openai.response_events import ResponseReply
from peerd.daemon.gateway.reading import convert
from peerd.protocol import limits
from peerd.protocol.requests.chat import ChatMessage, Thinking, ToolCall
from peerd.protocol.requests.options import show
from peerd.protocol.requests.structures import text_of
from peerd.protocol.wire.messages import Generate

_STATELESS = "this server stores nothing. Send the whole conversation as input"


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: MessageContent


class _Call(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _CallOutput(msgspec.Struct):
    call_id: str
    output: MessageContent


class _Thought(msgspec.Struct):
    content: MessageContent | None = None


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    format: Format | None = None
    verbosity: str | None = None


class _Effort(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    mode: str | None = None
    context: str | None = None
    summary: str | None = None  # the reasoning is given in full
    generate_summary: str | None = None


class ResponseRequest(ChatFields, kw_only=True):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "background": (False,),
        "background_options": (),
        "context_management": ([],),
        "truncation": ("disabled",),
    }
    renamed: ClassVar[Mapping[str, str]] = {"json_schema": "text", "messages": "input"}

    input: str | Annotated[list[dict[str, Any]], msgspec.Meta(max_length=limits.CHAT_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    max_tool_calls: int | None = None  # counts only built-in tools, and there are none
    include: tuple[str, ...] = ()
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Effort = msgspec.field(default_factory=_Effort)
    metadata: dict[str, Any] | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None

    def calls(self, selection: dict[str, Any], thinking: Thinking) -> list[Generate]:
        for name in ("previous_response_id", "conversation", "prompt"):
            if getattr(self, name):
                raise unsupported(name, _STATELESS)
        for path, value, usual in [
            ("text.verbosity", self.text.verbosity, "medium"),
            ("reasoning.mode", self.reasoning.mode, "standard"),
            ("reasoning.context", self.reasoning.context, "auto"),
        ]:
            if value not in (None, usual):
                raise unsupported(path, f"it can only be {usual!r}")
        form = self.text.format or Format("text")
        scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = (
            self.sampling_options()
            | self.tool_options()
            | self.template_options(thinking, self.reasoning.effort, "reasoning.effort")
            | schema_options(form.type, form.schema, "text.format.schema")
            | ceiling(self.max_output_tokens)
            | {"logprobs": (self.top_logprobs or 0) if scores else None}
        )
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        messages += map(_joined, _turns(_message_of(item, f"input[{i}]") for i, item in enumerate(items)))
        return plan_calls(options | selection, 1, messages=messages)

    def reply(self, model: str) -> ResponseReply:
        form = self.text.format or Format("text")
        if form.type == "json_schema":
            form = msgspec.structs.replace(form, name=form.name or "response")
        repeated = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice")
        return ResponseReply(
            {name: getattr(self, name) for name in (*repeated, "temperature", "top_p", "top_logprobs")}
            | {
                "model": model,
                "tools": [{"parameters": None, "strict": False} | tool for tool in self.tools],
                "text": {"format": form},
                "reasoning": {"effort": self.reasoning.effort, "summary": None},
            }
        )


def _message_of(item: dict[str, Any], path: str) -> ChatMessage:
    match item.get("type") or "message":
        case "message":
            message = convert(item, _Message, path)
            return ChatMessage(message.role, text_of(message.content, f"{path}.content"))
        case "reasoning":
            thought = text_of(convert(item, _Thought, path).content, f"{path}.content")
            return ChatMessage("assistant", "", reasoning=thought or None)
        case "function_call":
            call = convert(item, _Call, path)
            made = ToolCall(call.call_id, call.name, call.arguments or "{}")
            return ChatMessage("assistant", "", tool_calls=(made,))
        case "function_call_output":
            result = convert(item, _CallOutput, path)
            return ChatMessage("tool", text_of(result.output, f"{path}.output"), tool_call_id=result.call_id)
        case "item_reference":
            raise unsupported(path, _STATELESS)
        case kind:
            raise unsupported(path, f"items of type {show(kind)} cannot be read")


def _turns(items: Iterable[ChatMessage]) -> list[list[ChatMessage]]:
    """An assistant's turn comes as several items: its reasoning, its text and each of its calls."""
    turns: list[list[ChatMessage]] = []
    has_text = False
    for item in items:
        if not (turns and turns[-1][0].role == item.role == "assistant") or (has_text and item.content):
            turns.append([])
            has_text = False
        turns[-1].append(item)
        has_text = has_text or bool(item.content)
    return turns


def _joined(turn: list[ChatMessage]) -> ChatMessage:
    return msgspec.structs.replace(
        turn[0],
        content="".join(item.content for item in turn),
        reasoning="\n".join(item.reasoning for item in turn if item.reasoning) or None,
        tool_calls=tuple(call for item in turn for call in item.tool_calls),
    )
