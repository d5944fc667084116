"""Reads arguments that stand in XML-like tags, and streams them as JSON."""

import ast
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from peerd.protocol.text.replies.formats import CallFormat, Tags, words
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


class _Place(NamedTuple):
    """What may come after a value."""

    tags: Tags
    calls: CallFormat
    unseen: set[str] | None  # the arguments yet to come; None where an end tag cannot be done without

    @property
    def followers(self) -> tuple[str, ...]:
        return (self.tags.key, *words(self.calls.end))


def read_tags(reader: Reader, name: str, tags: Tags, calls: CallFormat) -> Rule[bool]:
    """A call that lacks its end keeps an open brace, so that nobody runs half of it."""
    declared = reader.form.tagged_arguments.get(name)
    place = _Place(tags, calls, None if declared is None else set(declared))
    if not (yield from reader.sees(*place.followers)):
        return False
    reader.start_call(name)
    reader.add_arguments("{")
    separator, texts = "", reader.form.text_arguments.get(name, {})
    while (yield from reader.drop(tags.key)):
        if not (found := (yield from _key(reader, tags))):
            return True
        key, said_json = found
        if place.unseen:
            place.unseen.discard(key)
        reader.add_arguments(f"{separator}{as_json(key)}: ")
        separator = ", "
        others = None if said_json else () if tags.json_value else texts.get(key)
        if not (yield from _value(reader, place, others)):
            return True
    if (yield from reader.sees(*words(calls.end))):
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


def _value(reader: Reader, place: _Place, others: Sequence[str] | None) -> Rule[bool]:
    """`others` are the types that a bare string's place takes besides. None if it is no such place."""
    if others is not None and not others:
        reader.add_arguments('"')
        closed = yield from _text(reader, place, lambda text: reader.add_arguments(escaped(text)))
        reader.add_arguments('"' * closed)
        return closed
    letters: list[str] = []
    closed = yield from _text(reader, place, letters.append)
    text = "".join(letters)
    reader.add_arguments(_typed(text, others) if closed else f'"{escaped(text)}')
    return closed


def _text(reader: Reader, place: _Place, add: Callable[[str], None]) -> Rule[bool]:
    """Nothing is escaped, so an end tag that leads nowhere belongs to the value."""
    tags = place.tags
    before_end = tags.padding
    if tags.wrapper and (yield from reader.literal(tags.wrapper[0])):
        before_end, place = tags.wrapper[1], place._replace(unseen=None)
        reader.take()
    while (yield from reader.peek()):
        start = reader.at
        yield from reader.literal(before_end)
        if (yield from reader.match(tags.end, spaces_first=False)):
            yield from reader.skip_spaces()
            if (yield from reader.sees(*place.followers)) or not (yield from reader.peek()):
                reader.take()
                return True
        reader.at = start
        end_is_missing = yield from _goes_on_unclosed(reader, place)
        reader.at = start
        if end_is_missing:
            return True
        reader.at += 1
        add(reader.take())
    return False


def _goes_on_unclosed(reader: Reader, place: _Place) -> Rule[bool]:
    """Whether an argument that is yet to come begins here, or the end of the call."""
    tags, calls, unseen = place
    if unseen is None or not ((yield from reader.literal("\n")) or not tags.padding):
        return False
    start = reader.at
    if (yield from reader.match(tags.key, spaces_first=False)):
        reader.at = start
        openings = list(filter(None, (tags.value, tags.json_value)))
        return (yield from reader.match(*(tags.key + key + each for key in unseen for each in openings)))
    if not (yield from reader.match(calls.end, spaces_first=False)):
        return False
    if (yield from reader.match(*(f"{calls.between} {each}" for each in calls.start))):
        return (yield from reader.word()) in reader.form.tools
    yield from reader.match(calls.closing)
    yield from reader.skip_spaces()
    return (yield from reader.has_stopped())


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
