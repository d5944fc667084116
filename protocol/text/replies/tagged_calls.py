"""Reads arguments that stand in XML-like tags, and streams them as JSON."""

import ast
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from peerd.protocol.text.replies.formats import Tags, words
from peerd.protocol.text.replies.json_calls import parsed
from peerd.protocol.text.replies.reader import Reader, Rule

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_KEY_LETTERS = 256


def read_tags(reader: Reader, name: str, tags: Tags, end: str) -> Rule[bool]:
    """A call that lacks its end keeps an open brace, so that nobody runs half of it."""
    followers = (tags.key, *words(end))
    if not (yield from reader.sees(*followers)):
        return False
    reader.start_call(name)
    reader.add_arguments("{")
    separator, texts = "", reader.form.text_arguments.get(name, {})
    while (yield from reader.drop(tags.key)):
        if not (found := (yield from _key(reader, tags))):
            return True
        key, said_json = found
        reader.add_arguments(f"{separator}{as_json(key)}: ")
        separator = ", "
        others = None if said_json else () if tags.json_value else texts.get(key)
        if not (yield from _value(reader, tags, followers, others)):
            return True
    if (yield from reader.sees(*words(end))):
        reader.add_arguments("}")
    return True


def _key(reader: Reader, tags: Tags) -> Rule[tuple[str, bool] | None]:
    letters: list[str] = []
    while (yield from reader.peek()) and len(letters) <= _KEY_LETTERS:
        for opening in filter(None, (tags.value, tags.json_value)):
            if (yield from reader.match(opening, spaces_first=False)):
                yield from reader.literal(tags.padding)
                reader.take()
                return "".join(letters).strip(), opening == tags.json_value
        reader.at += 1
        letters.append(reader.take())
    return None


def _value(reader: Reader, tags: Tags, followers: Sequence[str], others: Sequence[str] | None) -> Rule[bool]:
    """`others` are the types that a bare string's place takes besides. None if it is no such place."""
    if others is not None and not others:
        reader.add_arguments('"')
        closed = yield from _text(reader, tags, followers, lambda text: reader.add_arguments(escaped(text)))
        reader.add_arguments('"' * closed)
        return closed
    letters: list[str] = []
    closed = yield from _text(reader, tags, followers, letters.append)
    text = "".join(letters)
    reader.add_arguments(_typed(text, others) if closed else f'"{escaped(text)}')
    return closed


def _text(reader: Reader, tags: Tags, followers: Sequence[str], add: Callable[[str], None]) -> Rule[bool]:
    """Nothing is escaped, so an end tag that leads nowhere belongs to the value."""
    before_end = tags.padding
    if tags.wrapper and (yield from reader.literal(tags.wrapper[0])):
        before_end = tags.wrapper[1]
        reader.take()
    while (yield from reader.peek()):
        start = reader.at
        yield from reader.literal(before_end)
        if (yield from reader.match(tags.end, spaces_first=False)):
            yield from reader.skip_spaces()
            if (yield from reader.sees(*followers)) or not (yield from reader.peek()):
                reader.take()
                return True
        reader.at = start + 1
        add(reader.take())
    return False


def _typed(text: str, others: Sequence[str] | None) -> str:
    value = parsed(text)
    if value is ...:
        value = _python_value(text)
    kind = JSON_TYPES.get(type(value))
    fits = kind and (others is None or kind in others or (kind == "integer" and "number" in others))
    try:
        written = as_json(value if fits else text)
        written.encode()
    except (TypeError, ValueError, RecursionError):
        return as_json(text)
    return written


def _python_value(text: str) -> Any:
    """Templates that print a value with Jinja have taught their models `True` and `{'a': None}`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # a bad escape would be quoted in the log
            value = ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ...
    return ... if isinstance(value, str) else value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escaped(text: str) -> str:
    return as_json(text)[1:-1]
