"""Checks the nested parts of a request, and brings OpenAI's shapes of them to ours."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest

_TEXT_FIELDS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text"), "text") | {
    "refusal": "refusal"
}


class NotText(InvalidRequest):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} is not like {{'type': 'text', 'text': …}}; peerd reads only text")
        self.path = path


def plain_json(name: str, value: Any) -> Any:
    """A copy made only of JSON's types, within the limits on size and depth."""
    room, values = limits.STRUCTURE_BYTES, limits.STRUCTURE_VALUES

    def copy(item: Any, depth: int) -> Any:
        nonlocal room, values
        room -= 4 + (len(item.encode()) if isinstance(item, str) else 0)
        if room < 0:
            raise InvalidRequest(f"{name} is over the limit of {limits.STRUCTURE_BYTES:,} bytes; shorten it")
        if depth > limits.STRUCTURE_DEPTH:
            raise InvalidRequest(f"{name} is nested more than {limits.STRUCTURE_DEPTH} deep; flatten it")
        if isinstance(item, msgspec.Struct):
            item = msgspec.structs.asdict(item)
        if isinstance(item, Mapping | list | tuple) and (values := values - len(item)) < 0:
            raise InvalidRequest(
                f"{name} is over the limit of {limits.STRUCTURE_VALUES:,} values; shorten it"
            )
        if isinstance(item, Mapping):
            if not all(isinstance(key, str) for key in item):
                raise InvalidRequest(f"{name} has a key that is not text")
            return {copy(key, depth): copy(each, depth + 1) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [copy(each, depth + 1) for each in item]
        if isinstance(item, int) and not -(2**63) <= item < 2**64:
            return copy(float(item) if item.bit_length() < 1024 else math.inf, depth)
        if isinstance(item, float) and not math.isfinite(item):
            raise InvalidRequest(f"{name} holds a number that is not finite")
        if item is None or isinstance(item, str | int | float):
            return item
        raise InvalidRequest(f"{name} holds a {type(item).__name__}, which is not JSON")

    try:
        return copy(value, 0)
    except UnicodeEncodeError:
        raise InvalidRequest(f"{name} is not valid Unicode; send UTF-8") from None


def flat_function(value: Any) -> Any:
    """OpenAI nests a tool, a choice and a call under "function". Any other "type" is left, to be refused."""
    if not isinstance(value, Mapping) or value.get("type", "function") != "function":
        return value
    flat = dict(value)
    if isinstance(flat.get("function"), Mapping):
        flat.update(flat.pop("function"))
    return {key: each for key, each in flat.items() if key not in ("type", "index") and each is not None}


def flat_message(message: Any) -> Any:
    """Takes a message as OpenAI's clients write it, with its empty fields and its content in parts."""
    if not isinstance(message, Mapping):
        return message
    flat = {key: each for key, each in message.items() if not (each is None or each == [])}
    if "reasoning_content" in flat:
        flat["reasoning"] = flat.pop("reasoning_content")
    if flat.get("role") == "assistant":
        flat.setdefault("content", "")
    if isinstance(parts := flat.get("content"), list | tuple):
        flat["content"] = text_of(parts, "messages: content")
    if isinstance(calls := flat.get("tool_calls"), list | tuple):
        flat["tool_calls"] = [flat_function(call) for call in calls]
    return flat


def text_of(content: str | Sequence[Any] | None, path: str) -> str:
    """Joins content that comes in parts. `path` says where it stands in the request."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(_text_of_part(part, f"{path}[{index}]") for index, part in enumerate(content))


def _text_of_part(part: Any, path: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or kind not in _TEXT_FIELDS:
        raise NotText(path)
    if not isinstance(text := part.get(_TEXT_FIELDS[kind]), str):
        raise InvalidRequest(f"{path} has no text")
    return text
