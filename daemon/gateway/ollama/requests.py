"""Requests to `/api/chat` and `/api/generate`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import msgspec

from peerd.daemon.gateway.choices import plan_calls
from peerd.daemon.gateway.efforts import effort_variables, switch_variables
from peerd.daemon.gateway.error_bodies import invalid, unsupported, unsupported_prefill
from peerd.daemon.gateway.models import Model
from peerd.daemon.gateway.ollama_options import sampling_options
from peerd.daemon.gateway.reading import Neutral, convert, known_fields, read_json
from peerd.protocol import limits
from peerd.protocol.requests.chat import ChatMessage, Thinking, Tool, ToolCall
from peerd.protocol.requests.options import check_prompt
from peerd.protocol.wire.messages import Generate

# A model stays loaded, and a chat that is too long is refused, never cut.
_HARMLESS = frozenset({"keep_alive", "shift", "truncate"})
_NEUTRAL: Neutral = {"images": ([],), "template": ("",), "width": (0,), "height": (0,), "steps": (0,)}


class Fields(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = True
    options: dict[str, Any] = {}
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=limits.TOP_LOGPROBS)] = 0

    @classmethod
    def read(cls, body: bytes) -> Self:
        fields: Self = convert(known_fields(read_json(body), cls, _HARMLESS, _NEUTRAL), cls)
        return fields

    def common_options(self) -> dict[str, Any]:
        schema = {"type": "object"} if self.format == "json" else self.format or None
        scores = self.top_logprobs if self.logprobs else None
        return sampling_options(self.options) | {"json_schema": schema, "logprobs": scores}

    def template_options(self, thinking: Thinking) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if isinstance(self.think, str):
            variables = effort_variables(thinking, self.think, "think")
        elif self.think is not None:
            variables = switch_variables(thinking, on=self.think)
        return {"chat_template_kwargs": variables or None}


class _Called(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Called
    id: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: Any = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(msgspec.Struct):
    function: _Function


class ChatRequest(Fields, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(max_length=limits.CHAT_MESSAGES)] = []
    tools: list[_Tool] = []

    def calls(self, model: Model) -> list[Generate]:
        if not self.messages:
            return []
        functions = (tool.function for tool in self.tools)
        tools = [Tool(each.name, each.description, each.parameters) for each in functions]
        options = self.common_options() | self.template_options(model.thinking) | {"tools": tools}
        chat = list(self._chat())
        # Ollama goes on with a last answer, so to it an empty one asks for a new one.
        if chat[-1].role == "assistant" and chat.pop() != ChatMessage("assistant", ""):
            raise unsupported_prefill(len(chat))
        return plan_calls(options | model.selection, 1, messages=chat)

    def _chat(self) -> Iterator[ChatMessage]:
        """Calls may have no ids, and results only a name or their order, but templates pair them by id."""
        unanswered: list[ToolCall] = []
        for index, message in enumerate(self.messages):
            if message.images:
                raise unsupported(f"messages[{index}].images", "peerd reads only text")
            content = message.content or ""
            if message.role == "tool":
                call = _answered(message, unanswered)
                name, call_id = (call.name, call.id) if call else (message.tool_name, message.tool_call_id)
                yield ChatMessage("tool", content, name, tool_call_id=call_id)
                continue
            unanswered = [
                ToolCall(
                    call.id or f"call_{index}_{number}", call.function.name, _json(call.function.arguments)
                )
                for number, call in enumerate(message.tool_calls or ())
            ]
            reasoning = message.thinking or None
            yield ChatMessage(message.role, content, reasoning=reasoning, tool_calls=tuple(unanswered))


def _answered(result: _Message, unanswered: list[ToolCall]) -> ToolCall | None:
    """Takes it off the list."""
    for index, call in enumerate(unanswered[: limits.TOOLS]):
        if result.tool_call_id == call.id or (
            not result.tool_call_id and result.tool_name in (None, "", call.name)
        ):
            return unanswered.pop(index)
    return None


def _json(arguments: dict[str, Any] | None) -> str:
    return msgspec.json.encode(arguments or {}).decode()


class GenerateRequest(Fields, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = []  # from an earlier reply

    def calls(self, model: Model) -> list[Generate]:
        if not (self.prompt or self.suffix):
            return []
        options = self.common_options() | model.selection
        if self.raw and (self.system or self.context):
            raise invalid("raw", "raw takes neither system nor context; put all text in the prompt")
        if self.raw or self.suffix or not model.takes_chats:
            prompt = "\n\n".join(filter(None, [self.system, self.prompt]))
            calls = plan_calls(options | {"suffix": self.suffix or None}, 1, [prompt])
        else:
            chat = [ChatMessage("system", self.system)] * bool(self.system) + [
                ChatMessage("user", self.prompt)
            ]
            calls = plan_calls(options | self.template_options(model.thinking), 1, messages=chat)
        history = check_prompt(self.context) if self.context else []
        return [msgspec.structs.replace(call, history=history) for call in calls]
