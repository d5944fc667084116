"""Puts a chat and its tools through the model's template, and learns from it how the reply will look."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec

from peerd.engine.chat.chat_template import ChatTemplate
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests import chat
from peerd.protocol.requests.chat import ChatMessage, Dialect, NamedTool, ReplyForm, Thinking, Tool, ToolCall
from peerd.protocol.requests.options import Options

_PROBE_TOOL = Tool("offered_probe", "A probe.", {"type": "object", "properties": {}})
_PROBE_CHAT = (
    ChatMessage("user", "Hello"),
    ChatMessage("assistant", "", tool_calls=(ToolCall("123456789", "called_probe", '{"a": 1}'),)),
    ChatMessage("tool", "Done", tool_call_id="123456789"),
)
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's; DeepSeek's and Granite's
_PROBE_EFFORTS = ("none", "low", "medium", "high")
_WRITTEN_CALLS: dict[Dialect, str] = {
    "hermes": r'<tool_call>\s*\{[^<]*"name": ?"called_probe"',
    "mistral-list": r'\[TOOL_CALLS\]\s*\[\{"name": ?"called_probe"',
    "mistral-args": r"\[TOOL_CALLS\]called_probe(\[CALL_ID\]\w+)?\[ARGS\]",
    "llama": r'\{"name": ?"called_probe", ?"parameters"',
}


class Conversation:
    def __init__(self, template: ChatTemplate, tool_template: ChatTemplate) -> None:
        self._template = template
        self._tool_template = tool_template

    def render(self, messages: Sequence[ChatMessage], options: Options) -> tuple[str, ReplyForm]:
        tools, dialect = options.offered_tools, None
        has_calls = any(message.tool_calls for message in messages)
        knows_tools = bool(tools) and "offered_probe" in self._probe and self._dialect is not None
        if knows_tools:
            dialect = self._dialect
        elif tools or (has_calls and "called_probe" not in self._probe):
            messages = _calls_as_text(_describing_tools(messages, options) if tools else messages)
            dialect, tools, has_calls = "hermes" if tools else None, (), False
        template = self._tool_template if tools or has_calls else self._template
        short_ids = has_calls and self._dialect in ("mistral-list", "mistral-args")
        prompt = template.render(
            [_message(message, short_ids) for message in messages],
            [_tool(tool) for tool in tools] or None,
            options.chat_template_kwargs or {},
        )
        names = tuple(tool.name for tool in options.offered_tools)
        form = ReplyForm(dialect, names, one_call=options.forces_call and not knows_tools)
        if prompt.rstrip().endswith(chat.THINK):
            form = msgspec.structs.replace(form, reasoning="opened")
        elif chat.THINK_END in template.source and not prompt.rstrip().endswith(chat.THINK_END):
            form = msgspec.structs.replace(form, reasoning="possible")
        return prompt, form

    def thinking(self) -> Thinking:
        switches = tuple(name for name in _THINKING_SWITCHES if self._heeds(name, (True, False), {}))
        return Thinking(
            mentioned=bool(re.search("think|reasoning", self._template.source, re.IGNORECASE)),
            switches=switches,
            takes_effort=self._heeds("reasoning_effort", _PROBE_EFFORTS, dict.fromkeys(switches, True)),
        )

    def _heeds(self, variable: str, values: Sequence[object], others: dict[str, Any]) -> bool:
        greeting = [_message(_PROBE_CHAT[0], short_ids=False)]
        prompts: set[str | None] = set()
        for value in values:
            try:
                prompts.add(self._template.render(greeting, None, others | {variable: value}))
            except InvalidRequest:
                prompts.add(None)
        return len(prompts) > 1

    @cached_property
    def _probe(self) -> str:
        """What the template makes of a tool and a call tells more than its source would."""
        messages = [_message(message, short_ids=False) for message in _PROBE_CHAT]
        try:
            return self._tool_template.render(messages, [_tool(_PROBE_TOOL)], {})
        except InvalidRequest:
            return ""

    @cached_property
    def _dialect(self) -> Dialect | None:
        return next((name for name, call in _WRITTEN_CALLS.items() if re.search(call, self._probe)), None)


def _describing_tools(messages: Sequence[ChatMessage], options: Options) -> list[ChatMessage]:
    """For a template without tools: the user's last turn describes them, in the Hermes format."""
    choice = options.tool_choice
    tools = [tool for tool in options.tools if not isinstance(choice, NamedTool) or tool.name == choice.name]
    verb = "Answer by calling" if options.forces_call else "If it helps you answer, call"
    example = f'{chat.CALL}\n{{"name": ..., "arguments": {{...}}}}\n{chat.CALL_END}'
    functions = [json.dumps(_tool(tool)["function"], ensure_ascii=False) for tool in tools]
    request = "\n".join([f"{verb} one of these functions:", *functions, "Write a call as:", example])
    turns = list(messages)
    for index in reversed(range(len(turns))):
        if turns[index].role == "user":
            turns[index] = msgspec.structs.replace(
                turns[index], content=f"{request}\n\n{turns[index].content}"
            )
            return turns
    return [*turns, ChatMessage("user", request)]


def _calls_as_text(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Results in a row share one turn of the user's, since some templates insist that roles alternate."""
    turns: list[ChatMessage] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            turns.append(ChatMessage("user", "\n".join(results)))
            continue
        for message in run:
            text = "\n".join(filter(None, [message.content, *map(_hermes_call, message.tool_calls)]))
            turns.append(msgspec.structs.replace(message, content=text, tool_calls=()))
    return turns


def _hermes_call(call: ToolCall) -> str:
    written = json.dumps({"name": call.name, "arguments": _arguments(call)}, ensure_ascii=False)
    return f"{chat.CALL}\n{written}\n{chat.CALL_END}"


def _tool(tool: Tool) -> dict[str, Any]:
    # Some templates fail without a description or parameters.
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _message(message: ChatMessage, short_ids: bool) -> dict[str, Any]:
    def call_id(given: str) -> str:
        fits = not short_ids or re.fullmatch("[a-zA-Z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    shaped: dict[str, Any] = msgspec.to_builtins(message)
    if message.role == "developer":
        shaped["role"] = "system"
    if message.reasoning is not None:
        shaped["reasoning_content"] = message.reasoning
    if message.tool_call_id is not None:
        shaped["tool_call_id"] = call_id(message.tool_call_id)
    if message.tool_calls:
        shaped["tool_calls"] = [
            {
                "id": call_id(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call)},
            }
            for call in message.tool_calls
        ]
    return shaped


def _arguments(call: ToolCall) -> Any:
    """Arguments that a model wrote badly stay text, so that the chat can go on to tell it so."""
    try:
        return json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments
