"""The items of a conversation in `/v1/responses`, and the chat that they make."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from peerd.daemon.gateway.error_bodies import unsupported
from peerd.daemon.gateway.openai.fields import MessageContent
from peerd.daemon.gateway.openai.response_tools import SEARCH, Offer, custom_arguments, flat_name, read_offers
from peerd.daemon.gateway.reading import convert
from peerd.protocol.requests.chat import ChatMessage, ToolCall
from peerd.protocol.requests.options import show
from peerd.protocol.requests.structures import text_of

_PACKED = "peerd."


class Item(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one item adds to a conversation."""

    message: ChatMessage | None = None
    offers: tuple[Offer, ...] = ()
    effort: str | None = None


class Reference(msgspec.Struct):
    id: str


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: MessageContent


class _AgentMessage(msgspec.Struct):
    content: MessageContent | None = None


class _Call(msgspec.Struct, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: str


class _CustomCall(_Call):
    input: str


class _SearchCall(msgspec.Struct):
    call_id: str
    arguments: Any


class _CallOutput(msgspec.Struct):
    call_id: str
    output: MessageContent


class _Tools(msgspec.Struct):
    tools: list[dict[str, Any]]
    call_id: str | None = None


class _Summary(msgspec.Struct):
    text: str


class _Thought(msgspec.Struct):
    content: MessageContent | None = None
    encrypted_content: str | None = None
    summary: list[_Summary] | None = None


class _Effort(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None


class _Update(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    id: str | None = None
    reasoning: _Effort | None = None


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, the only form in which some clients send reasoning back. It hides nothing."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def read_item(item: dict[str, Any], path: str) -> Item | Reference:
    match item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message"):
        case "item_reference":
            reference: Reference = convert(item, Reference, path)
            return reference
        case "message":
            message = convert(item, _Message, path)
            return Item(ChatMessage(message.role, text_of(message.content, f"{path}.content")))
        case "agent_message":
            content = convert(item, _AgentMessage, path).content
            parts = list(map(_in_the_clear, content)) if isinstance(content, list) else content
            return Item(ChatMessage("user", text_of(parts, f"{path}.content")))
        case "reasoning":
            thought = _reasoning_of(convert(item, _Thought, path), path)
            return Item(ChatMessage("assistant", "", reasoning=thought or None))
        case "function_call":
            call = convert(item, _FunctionCall, path)
            return _called(call.call_id, flat_name(call.namespace, call.name), call.arguments or "{}")
        case "custom_tool_call":
            call = convert(item, _CustomCall, path)
            return _called(call.call_id, flat_name(call.namespace, call.name), custom_arguments(call.input))
        case "tool_search_call":
            call = convert(item, _SearchCall, path)
            return _called(call.call_id, SEARCH, msgspec.json.encode(call.arguments).decode())
        case "function_call_output" | "custom_tool_call_output":
            result = convert(item, _CallOutput, path)
            text = text_of(result.output, f"{path}.output")
            return Item(ChatMessage("tool", text, tool_call_id=result.call_id))
        case "tool_search_output":
            found = convert(item, _Tools, path)
            offers = tuple(read_offers(found.tools, f"{path}.tools"))
            names = msgspec.json.encode({"tools": [offer.function.name for offer in offers]}).decode()
            return Item(ChatMessage("tool", names, tool_call_id=found.call_id), offers)
        case "additional_tools":
            return Item(offers=tuple(read_offers(convert(item, _Tools, path).tools, f"{path}.tools")))
        case "configuration_update":
            return Item(effort=(convert(item, _Update, path).reasoning or _Effort()).effort)
        case kind:
            raise unsupported(path, f"items of type {show(kind)} cannot be read. Leave them out")


def chat_of(items: Sequence[Item], *, earlier_reasoning: bool) -> list[ChatMessage]:
    """Without `earlier_reasoning`, only that since the user last spoke is kept."""
    chat = list(map(_joined, _turns(item.message for item in items if item.message)))
    if not earlier_reasoning:
        asked = max((index for index, message in enumerate(chat) if message.role == "user"), default=0)
        chat[:asked] = [msgspec.structs.replace(message, reasoning=None) for message in chat[:asked]]
    return chat


def _called(call_id: str, name: str, arguments: str) -> Item:
    return Item(ChatMessage("assistant", "", tool_calls=(ToolCall(call_id, name, arguments),)))


def _in_the_clear(part: dict[str, Any]) -> dict[str, Any]:
    """Codex labels what one agent wrote for another as encrypted, but it is our model's own text."""
    if part.get("type") == "encrypted_content":
        return {"type": "text", "text": part.get("encrypted_content")}
    return part


def _reasoning_of(thought: _Thought, path: str) -> str:
    if thought.content:
        return text_of(thought.content, f"{path}.content")
    if (packed := thought.encrypted_content or "").startswith(_PACKED):
        text: bytes = convert(packed.removeprefix(_PACKED), bytes, f"{path}.encrypted_content")
        return text.decode(errors="replace")
    return "\n\n".join(part.text for part in thought.summary or ())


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
