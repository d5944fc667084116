"""A request to `/v1/messages`, or for its count of tokens."""

from typing import Annotated, Any, Literal, Self

import msgspec

from peerd.daemon.gateway.anthropic.turns import Content, Turn, chat_of, system_chat
from peerd.daemon.gateway.choices import ceiling, plan_calls
from peerd.daemon.gateway.efforts import effort_variables, switch_variables
from peerd.daemon.gateway.error_bodies import invalid, unsupported, unsupported_prefill
from peerd.daemon.gateway.reading import Neutral, convert, known_fields, read_json
from peerd.protocol import limits
from peerd.protocol.requests.chat import NamedTool, Thinking, Tool
from peerd.protocol.requests.options import show
from peerd.protocol.wire.messages import Generate

# They label a request, or steer billing and caches. None changes the answer.
_HARMLESS = frozenset(
    {
        "betas",
        "billing_policy",
        "cache_control",
        "diagnostics",
        "inference_geo",
        "metadata",
        "service_tier",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
)
_NEUTRAL: Neutral = {"compaction": (), "container": (), "mcp_servers": ([],), "thread": ()}


class _Tool(msgspec.Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] = []


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(msgspec.Struct, forbid_unknown_fields=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Edit(msgspec.Struct):
    type: str


class _ContextManagement(msgspec.Struct):
    edits: list[_Edit] = []


class MessagesRequest(msgspec.Struct, kw_only=True):
    messages: Annotated[list[Turn], msgspec.Meta(max_length=limits.CHAT_MESSAGES)]
    model: str | None = None
    system: Content = ""
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop_sequences: list[str] = []
    tools: list[dict[str, Any]] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking = msgspec.field(default_factory=_Thinking)
    output_config: _Output = msgspec.field(default_factory=_Output)
    output_format: _Format | None = None  # its earlier place
    context_management: _ContextManagement = msgspec.field(default_factory=_ContextManagement)

    @classmethod
    def read(cls, body: bytes) -> Self:
        request: Self = convert(known_fields(read_json(body), cls, _HARMLESS, _NEUTRAL), cls)
        return request

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def calls(self, selection: dict[str, Any], thinking: Thinking) -> list[Generate]:
        for index, edit in enumerate(self.context_management.edits):
            if not edit.type.startswith("clear_thinking"):  # The model's template decides that.
                raise unsupported(f"context_management.edits[{index}]", "this server never edits a chat")
        chat = system_chat(self.system)
        for index, turn in enumerate(self.messages):
            chat += chat_of(turn, f"messages[{index}]")
        form = self.output_config.format or self.output_format
        options = self._tool_options() | ceiling(self.max_tokens) | selection
        options |= {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "seed")}
        options |= {"stop": self.stop_sequences, "json_schema": form and form.schema}
        return plan_calls(options | {"chat_template_kwargs": self._variables(thinking) or None}, 1, (), chat)

    def check_ends_in_question(self) -> None:
        if self.messages and self.messages[-1].role == "assistant":
            raise unsupported_prefill(len(self.messages) - 1)

    def _variables(self, thinking: Thinking) -> dict[str, Any]:
        if self.thinks and (effort := self.output_config.effort):
            return effort_variables(thinking, effort, "output_config.effort")
        return switch_variables(thinking, on=self.thinks)

    def _tool_options(self) -> dict[str, Any]:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise invalid("tool_choice.name", "tool_choice.name is missing")
        return {
            "tools": [_tool(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            "tool_choice": {"any": "required", "tool": NamedTool(choice.name)}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }


def _tool(given: dict[str, Any], path: str) -> Tool:
    if (kind := given.get("type")) not in (None, "custom"):
        raise unsupported(
            path, f"it is of type {show(kind)}, and only tools with an input_schema can be called"
        )
    tool: _Tool = convert(given, _Tool, path)
    examples = [f"Example: {msgspec.json.encode(each).decode()}" for each in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) or None
    return Tool(tool.name, description, tool.input_schema, bool(tool.strict))
