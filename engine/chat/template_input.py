"""Messages and tools in the shapes that transformers gives a chat template."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from peerd.protocol.requests.chat import ChatMessage, Tool, ToolCall


def shaped_tool(tool: Tool) -> dict[str, Any]:
    # Some templates fail without a description or parameters.
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def shaped_messages(messages: Sequence[ChatMessage], reasoning_key: str | None) -> list[dict[str, Any]]:
    return [_shaped(message, reasoning_key) for message in messages]


def _shaped(message: ChatMessage, reasoning_key: str | None) -> dict[str, Any]:
    shaped: dict[str, Any] = msgspec.to_builtins(message)
    if (reasoning := shaped.pop("reasoning", None)) and reasoning_key:
        shaped[reasoning_key] = reasoning
    if message.tool_calls:
        shaped["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_of(call)},
            }
            for call in message.tool_calls
        ]
    return shaped


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Arguments that a model wrote badly are kept, so that the chat can go on to tell it so."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}
