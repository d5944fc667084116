"""Reads calls whose arguments are JSON."""

from typing import Any

import msgspec

from peerd.protocol.text.replies.formats import Envelope
from peerd.protocol.text.replies.reader import STAND_INS, Reader, Rule

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_envelope(reader: Reader, keys: Envelope, *, marked: bool) -> Rule[bool]:
    """Streams the arguments if the name comes first, as it nearly always does."""
    name, arguments, separator = None, "{}" if marked else None, "{"
    while (yield from reader.match(separator)):
        separator = ","
        key = parsed((yield from _value(reader)))
        known = key in (keys.name, keys.id or "id", "type", *_ARGUMENT_KEYS)
        if not (known and (yield from reader.match(":"))):
            return False
        if key in _ARGUMENT_KEYS and name and (yield from read_arguments(reader, name)):
            yield from _close_object(reader)
            return True
        value = yield from _value(reader)
        if key == keys.name and not reader.may_call(name := parsed(value), marked=marked):
            return False
        if key in _ARGUMENT_KEYS:
            arguments = text if isinstance(text := parsed(value), str) else value
    if not (name and arguments and isinstance(parsed(arguments), dict) and (yield from reader.match("}"))):
        return False
    reader.start_call(name)
    reader.add_arguments(arguments)
    return True


def read_arguments(reader: Reader, name: str) -> Rule[bool]:
    yield from reader.skip_spaces()
    if (yield from reader.peek()) != "{":
        return False
    reader.start_call(name)
    yield from _value(reader, streamed=True)
    return True


def _close_object(reader: Reader) -> Rule[None]:
    while (yield from reader.match(",")) and (yield from _value(reader)) and (yield from reader.match(":")):
        yield from _value(reader)
    yield from reader.drop("}")


def _value(reader: Reader, *, streamed: bool = False) -> Rule[str]:
    """Reads to the end of a JSON string, object or array, or to a marker that cuts it short."""
    yield from reader.skip_spaces()
    start, depth, quoted, escaped = reader.at, 0, False, False
    while letter := (yield from reader.peek()):
        if quoted:
            quoted, escaped = escaped or letter != '"', letter == "\\" and not escaped
        elif letter == "<" or ord(letter) in STAND_INS or not (depth or letter in '"{['):
            break
        else:
            quoted = letter == '"'
            depth += (letter in "{[") - (letter in "}]")
        reader.at += 1
        if streamed:
            reader.add_arguments(reader.take())
        if not (depth or quoted):
            break
    return reader.since(start)


def parsed(text: str) -> Any:
    """`...` unless it is JSON in valid Unicode."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ...
