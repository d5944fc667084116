"""Reads JSON schemas, and restates in llguidance's keywords what zod and pydantic say in others."""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from peerd.protocol.text.replies.tagged_calls import JSON_TYPES

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_ANNOTATIONS |= {"$schema", "$comment", "$defs", "definitions"}
_HOLD_ONE_OR_A_LIST = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_HOLD_ONE_OR_A_LIST |= {"anyOf", "allOf", "oneOf"}
_HOLD_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_UNENFORCEABLE = {"propertyNames", "uniqueItems", "not", "if", "then", "else", "contains", "minContains"}
_UNENFORCEABLE |= {"maxContains", "dependencies", "dependentRequired", "dependentSchemas"}
_UNENFORCEABLE |= {"unevaluatedItems", "unevaluatedProperties"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_FORMATS_OF_ANY_TEXT = ("path", "file-path", "directory-path", "binary", "password")
_HEX = "[0-9a-f]"
_FORMAT_PATTERNS = {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
}
# The lookaheads of zod's email and pydantic's Decimal, and patterns that match only what they let through.
_LOOKAHEADS = {r"^(?!\.)(?!.*\.\.)": r"^[^.]+(\.[^.]+)*$", r"^(?!^[-+.]*$)": "[0-9]"}
_REFERENCE_HOPS = 16
_MOST_BRANCHES = 256
# A template may take a field of such a name for the keyword, as Gemma 4's does, so a probe keeps the name.
_MISTAKEN_NAMES = {"description", "type", "properties", "required", "nullable", "items", "enum", "title"}
MARK = re.compile("7031[0-9]{8}")


def enforceable(schema: Schema) -> Schema:
    """Admits no value that `schema` does not. What cannot be restated stays, for llguidance to refuse."""
    restated: Schema = _each_part(schema, lambda part: _restated(part, schema)) or schema
    return restated


def loosened(schema: Schema) -> Schema:
    """Without what llguidance would refuse, for a call that is not strict."""

    def loosen(part: Schema) -> Schema:
        kept = {key: value for key, value in part.items() if key not in _UNENFORCEABLE}
        if kept.get("format") not in _FORMATS:
            kept.pop("format", None)
        if any(mark in str(kept.get("pattern")) for mark in ("(?=", "(?!", "(?<")):
            del kept["pattern"]
        if "oneOf" in kept:
            kept.setdefault("anyOf", kept.pop("oneOf"))
        return kept

    loose: Schema = _each_part(schema, loosen)
    return loose


def marked(schema: Schema) -> tuple[Schema, set[str]]:
    """With a `MARK` for each field's name, allowed value, union and reference; and those marks."""
    marks: set[str] = set()

    def mark() -> str:
        marks.add(new := f"7031{len(marks):08}")
        return new

    def like(value: Any) -> Any:
        if isinstance(value, str):  # no shorter, since gpt-oss's template leaves out a long type
            return f"m{mark()}".ljust(len(value), "m")
        return int(mark()) if type(value) in (int, float) else value

    def described(field: Any) -> Any:
        return field | {"description": mark()} if isinstance(field, dict) else field

    def change(part: Schema) -> Schema:
        if isinstance(fields := part.get("properties"), dict):
            names = {name: like(name) for name in fields if name not in _MISTAKEN_NAMES}
            part["properties"] = {
                names.get(name, name): field if name in names else described(field)
                for name, field in fields.items()
            }
            if required := _listed(part.get("required")):
                part["required"] = [names.get(str(name), name) for name in required]
        if "const" in part:
            part["const"] = like(part["const"])
        if values := _listed(part.get("enum")):
            part["enum"] = list(map(like, values))
        for key in ("anyOf", "oneOf", "allOf"):
            if options := _listed(part.get(key)):
                part[key] = [*options, {"type": "string", "enum": [mark()]}]
        if "$ref" in part:
            part["$ref"] = f"#/$defs/d{mark()}"
        return part

    return _each_part(schema, change), marks


def _each_part(node: Any, change: Callable[[Schema], Schema | bool]) -> Any:
    if isinstance(node, list):
        return [_each_part(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    part = dict(node)
    for key, value in node.items():
        if key in _HOLD_ONE_OR_A_LIST:
            part[key] = _each_part(value, change)
        elif key in _HOLD_BY_NAME and isinstance(value, dict):
            part[key] = {name: _each_part(each, change) for name, each in value.items()}
    return change(part)


def _restated(part: Schema, root: Schema) -> Schema | bool:
    if part.get("not") in ({}, True):  # zod's `never`
        return False
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    if isinstance(kind := part.get("format"), str) and kind not in _FORMATS:
        if kind in _FORMAT_PATTERNS:
            part.setdefault("pattern", _FORMAT_PATTERNS[kind])
        if "pattern" in part or kind in _FORMATS_OF_ANY_TEXT:  # zod's own formats are their patterns
            del part["format"]
    for start, narrower in _LOOKAHEADS.items():
        if isinstance(pattern := part.get("pattern"), str) and pattern.startswith(start):
            rest = "^" + pattern.removeprefix(start)
            part = part | {"pattern": rest, "allOf": [*_listed(part.get("allOf")), {"pattern": narrower}]}
    return _with_names(part, root) if "propertyNames" in part else part


def _with_names(part: Schema, root: Schema) -> Schema:
    names = resolved(part["propertyNames"], root)
    if names is None or names.get("type", "string") != "string":
        return part
    rules = keywords(names) - {"type"} - ({"format"} if "pattern" in names else set())
    rest = {key: value for key, value in part.items() if key != "propertyNames"}
    if not rules:
        return rest
    values, known = part.get("additionalProperties", True), part.get("properties", {})
    if "patternProperties" in part or not isinstance(known, dict):
        return part
    rest["additionalProperties"] = False
    if rules in ({"enum"}, {"const"}):
        allowed = [name for name in choices(names) if isinstance(name, str)]
        return rest | {"properties": {name: known.get(name, values) for name in allowed}}
    if rules <= {"minLength", "maxLength"} and not known:
        pattern = rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        return rest | {"patternProperties": {pattern: values}}
    if rules == {"pattern"} and not known:
        return rest | {"patternProperties": {str(names["pattern"]): values}}
    return part


def keywords(schema: Schema) -> set[str]:
    """Those that say which values it admits."""
    return {key for key in schema.keys() - _ANNOTATIONS if not key.startswith("x-")}


def choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def resolved(schema: Any, root: Schema) -> Schema | None:
    """Follows references that stand alone. None for a schema that admits nothing, or is none."""
    for _ in range(_REFERENCE_HOPS):
        if not isinstance(schema, dict):
            return {} if schema is True else None
        if keywords(schema) != {"$ref"}:
            return schema
        schema = _target(schema["$ref"], root)
    return None


def _target(reference: Any, root: Schema) -> Any:
    document, *path = str(reference).split("/")
    node: Any = root if document == "#" else None
    for step in path:
        node = (
            node.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        )
    return node


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a union. Any other schema is its only one."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        part = resolved(waiting.pop(), root)
        if part is None:
            continue
        if keywords(part) == {"anyOf"}:
            waiting += reversed(_listed(part["anyOf"]))
        elif isinstance(part.get("type"), list):
            waiting += (part | {"type": kind} for kind in reversed(part["type"]))
        else:
            found.append(part)
    return [schema]


def types(schema: Any, root: Schema) -> set[str]:
    """Empty where the schema does not say."""
    found: set[str] = set()
    for part in branches(schema, root):
        inner = [each for key in ("oneOf", "anyOf", "allOf") for each in _listed(part.get(key))]
        for each in [
            part,
            *filter(None, (resolved(each, root) for each in [_target(part.get("$ref"), root), *inner])),
        ]:
            stated = [each["type"]] if isinstance(each.get("type"), str) else []
            found.update(stated or (JSON_TYPES[type(value)] for value in choices(each)))
            found.update(["null"] if each.get("nullable") else [])
    return found


def is_simple_string(schema: Schema) -> bool:
    """Whether a grammar can say it without JSON's quotes."""
    rules = keywords(schema) - {"type"}
    if schema.get("type", "string") != "string":
        return False
    if rules in ({"enum"}, {"const"}):
        return bool(choices(schema)) and all(isinstance(value, str) for value in choices(schema))
    lengths = {key for key in ("minLength", "maxLength") if type(schema.get(key)) is int}
    return "type" in schema and rules <= lengths


def takes_bare_string(schema: Any, root: Schema) -> bool:
    """Beside anything but null, a bare string such as `3` could be read as a value that breaks the schema."""
    strings = [part for part in branches(schema, root) if part.get("type") != "null"]
    return bool(strings) and all(map(is_simple_string, strings))


def properties(schema: Schema) -> dict[str, Any]:
    found = (resolved(schema, schema) or {}).get("properties")
    return found if isinstance(found, dict) else {}


def text_arguments(schema: Schema, *, enforced: bool) -> dict[str, tuple[str, ...]]:
    """For `ReplyForm`. Under a grammar, a string that is not simple is written as JSON."""
    found = {}
    for key, part in properties(schema).items():
        kinds = types(part, schema)
        if takes_bare_string(part, schema) if enforced else "string" in kinds:
            found[key] = tuple(sorted(kinds - {"string"}))
    return found


def standing_alone(part: Schema, root: Schema) -> Schema:
    """A part of `root`, with what its references need."""
    if '"$ref"' not in json.dumps(part):
        return part

    def rehomed(each: Schema) -> Schema:
        document, slash, path = str(each.get("$ref")).partition("/")
        return each | {"$ref": f"#/$defs/root{slash}{path}"} if document == "#" else each

    nameless = {key: value for key, value in root.items() if key != "$id"}
    return {"allOf": [_each_part(part, rehomed)], "$defs": {"root": _each_part(nameless, rehomed)}}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
