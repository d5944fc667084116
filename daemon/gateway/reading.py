"""Reads a request's JSON into a dialect's structs, and names the field at fault."""

import difflib
import re
from collections.abc import Container, Mapping
from typing import Any

import msgspec

from peerd.daemon.gateway.error_bodies import invalid, unsupported
from peerd.protocol import limits

# Fields that are not supported, with the values at which they do nothing.
Neutral = Mapping[str, tuple[Any, ...]]

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_UNKNOWN_HINT = "this endpoint knows no such field. Leave it out"
_NEUTRAL_HINT = "it would change the answer, and this server cannot honour it. Leave it out"


def _has_too_many_parts(body: bytes) -> bool:
    """Decoding holds the GIL, and each object, array or string costs many times its text."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > limits.HTTP_JSON_PARTS:
        return True
    outside = b"".join(unescaped.split(b'"')[::2])
    return strings + outside.count(b"[") + outside.count(b"{") > limits.HTTP_JSON_PARTS


def read_json(body: bytes) -> dict[str, Any]:
    if _has_too_many_parts(body):
        parts = f"{limits.HTTP_JSON_PARTS:,} objects, arrays and strings"
        raise invalid(None, f"the body has more than {parts}; shorten it")
    too_deep = invalid(None, f"the body is nested more than {limits.HTTP_JSON_DEPTH} levels deep; flatten it")
    try:
        document = msgspec.json.decode(_whole_characters(body))
    except RecursionError:
        raise too_deep from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise invalid(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise invalid(None, "the body must be a JSON object")
    level: list[Any] = [document]
    for _ in range(limits.HTTP_JSON_DEPTH):
        values = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
        if any(type(value) is int and not -(2**63) <= value < 2**64 for value in values):
            raise invalid(None, "the body holds a whole number that does not fit in 64 bits")
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return document
    raise too_deep


def convert(value: Any, kind: Any, path: str = "") -> Any:
    """`path` says where the value stands in the request."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        what, _, where = str(error).partition(" - at `")
        param = (path + where.partition("$")[2].rstrip("`")).lstrip(".")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", what, re.DOTALL):
            raise unsupported(f"{param}.{unknown[1][:100]}", _UNKNOWN_HINT) from None
        missing = re.fullmatch(r"Object missing required field `(\w+)`", what)
        if missing:
            param = f"{param}.{missing[1]}".lstrip(".")
        raise invalid(param or None, f"{param} is missing" if missing else f"{param}: {what[:200]}") from None


def known_fields(
    given: Mapping[str, Any],
    kind: type[msgspec.Struct],
    harmless: Container[str],
    neutral: Neutral,
    path: str = "",
) -> dict[str, Any]:
    """Those of `kind` that are not null. Any other is refused, unless it cannot change the answer."""
    known = {}
    for name, value in given.items():
        param = f"{path}.{name[:100]}".lstrip(".")
        if name in kind.__struct_fields__:
            if value is not None:
                known[name] = value
        elif value is None or name in harmless or value in neutral.get(name, ()):
            continue
        elif name in neutral:
            raise unsupported(param, _NEUTRAL_HINT)
        elif near := difflib.get_close_matches(name[:100], kind.__struct_fields__, n=1, cutoff=0.85):
            raise unsupported(param, f"{_UNKNOWN_HINT}, or write {near[0]} if you meant that")
        else:
            raise unsupported(param, _UNKNOWN_HINT)
    return known


def _whole_characters(body: bytes) -> bytes:
    """JavaScript cuts strings inside an emoji, and writes the half as an escape."""
    return _LONE_SURROGATE.sub(rb"\\ufffd", body.replace(b"\\\\", b"\\u005c"))
