"""From Anthropic's messages, which are lists of blocks, to a chat."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from peerd.daemon.gateway.error_bodies import unsupported
from peerd.daemon.gateway.reading import convert
from peerd.protocol.requests.chat import ChatMessage, ToolCall
from peerd.protocol.requests.options import show

Content = str | list[dict[str, Any]]

# Claude Code's note for its vendor's accounts. It differs in each request, so no prefix would be reused.
_BILLING_NOTE = "x-anthropic-billing-header:"


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class _Text(msgspec.Struct):
    text: str


class _Thought(msgspec.Struct):
    thinking: str


class _Use(msgspec.Struct):
    id: str
    name: str
    input: dict[str, Any]


class _Result(msgspec.Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class _Document(msgspec.Struct):
    source: dict[str, Any]
    title: str | None = None
    context: str | None = None


def system_chat(system: Content) -> list[ChatMessage]:
    texts = [_text_of(*each) for each in _blocks(system, "system")]
    text = "\n".join(each for each in texts if "\n" in each.strip() or not each.startswith(_BILLING_NOTE))
    return [ChatMessage("system", text)] if text else []


def chat_of(turn: Turn, path: str) -> list[ChatMessage]:
    blocks = list(_blocks(turn.content, f"{path}.content"))
    if turn.role == "assistant":
        return [_answer(blocks)]
    results = [_result(*each) for each in blocks if each[0].get("type") == "tool_result"]
    texts = [_text_of(*each) for each in blocks if each[0].get("type") != "tool_result"]
    return results + [ChatMessage(turn.role, "\n".join(texts))] * bool(texts or not results)


def _blocks(content: Content, path: str) -> Iterator[tuple[dict[str, Any], str]]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return ((block, f"{path}[{index}]") for index, block in enumerate(blocks))


def _answer(blocks: list[tuple[dict[str, Any], str]]) -> ChatMessage:
    texts, thoughts, calls = [], [], []
    for block, path in blocks:
        match block.get("type"):
            case "thinking":
                thoughts.append(convert(block, _Thought, path).thinking)
            case "tool_use":
                use: _Use = convert(block, _Use, path)
                calls.append(ToolCall(use.id, use.name, msgspec.json.encode(use.input).decode()))
            case _:
                texts.append(_text_of(block, path))
    reasoning = "\n".join(thoughts) or None
    return ChatMessage("assistant", "".join(texts), reasoning=reasoning, tool_calls=tuple(calls))


def _result(block: dict[str, Any], path: str) -> ChatMessage:
    result: _Result = convert(block, _Result, path)
    text = _joined(result.content or "", f"{path}.content")
    return ChatMessage("tool", f"Error: {text}" if result.is_error else text, tool_call_id=result.tool_use_id)


def _joined(content: Content, path: str) -> str:
    return "\n".join(_text_of(*each) for each in _blocks(content, path))


def _text_of(block: dict[str, Any], path: str) -> str:
    kind = block.get("type")
    if kind == "text":
        return str(convert(block, _Text, path).text)
    if kind == "document":
        document: _Document = convert(block, _Document, path)
        if document.source.get("type") == "text":
            data = convert(document.source.get("data"), str, f"{path}.source.data")
            return "\n".join(filter(None, [document.title, document.context, data]))
    raise unsupported(path, f"it is of type {show(kind)}, and here peerd reads only plain text")
