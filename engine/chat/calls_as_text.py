"""Writes tools, calls and results as text, for a template that has no place for them."""

import json
from collections.abc import Sequence

from peerd.engine.chat.template_input import arguments_of, shaped_tool
from peerd.protocol.requests.chat import Tool, ToolCall
from peerd.protocol.text.replies.formats import ID, CallFormat, Envelope, Json, Literals

_EXAMPLE = ToolCall("", "function_name", '{"argument": "value"}')


def can_write(calls: CallFormat) -> bool:
    return isinstance(calls.body, Envelope | Json) or (
        isinstance(calls.body, Literals) and not calls.body.quote
    )


def describe_tools(tools: Sequence[Tool], calls: CallFormat) -> str:
    """The same whatever `tool_choice` is, so that the prompt's start can be reused."""
    functions = [_json(shaped_tool(tool)["function"]) for tool in tools]
    request = "If it helps you answer, call one of these functions:"
    return "\n".join([request, *functions, "Write a call as:", write_calls([_EXAMPLE], calls)])


def write_calls(made: Sequence[ToolCall], calls: CallFormat) -> str:
    written = (
        calls.start[0].replace(ID, str(index)) + _body(call, calls, index) + calls.end
        for index, call in enumerate(made)
    )
    return calls.opening.replace(" ", "") + calls.between.join(written) + calls.closing.replace(" ", "")


def _body(call: ToolCall, calls: CallFormat, index: int) -> str:
    body, arguments = calls.body, arguments_of(call)
    if isinstance(body, Envelope):
        return _json({body.name: call.name, body.arguments: arguments})
    if isinstance(body, Literals):
        members = ", ".join(f"{key}{body.assign}{_json(value)}" for key, value in arguments.items())
        return call.name + members.join(body.brackets)
    return call.name + calls.after_name[0].replace(ID, str(index)) + _json(arguments)


def write_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
