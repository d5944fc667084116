"""Writes the grammar of a tool's arguments for the formats in which they are not JSON."""

from collections.abc import Callable, Sequence
from typing import Any

from peerd.engine.chat import schemas
from peerd.engine.chat.lark import ANY_TEXT, Lark, either, json_value, quoted
from peerd.engine.chat.schemas import Schema
from peerd.protocol.text.replies.formats import Literals, Tags

OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ANY_KEY = "/[a-zA-Z0-9_.-]{1,64}/"
# Past these, a value is written as JSON, which the parser also reads.
_NESTING = 4
_NESTED_VALUES = 512


def members_of(schema: Schema | None) -> Schema | None:
    """The schema, if it says no more than which members an object has."""
    if schema is None or not schemas.keywords(schema) <= OBJECT_KEYWORDS:
        return None
    required = schema.get("required", [])
    listed = isinstance(required, list) and all(isinstance(key, str) for key in required)
    return schema if listed and isinstance(schema.get("properties", {}), dict) else None


class ArgumentGrammar:
    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._schema = members_of(schemas.resolved(root, root)) or {}
        self._room = _NESTED_VALUES

    def tags(self, tags: Tags) -> str:
        def member(key: str, schema: Any) -> str:
            return f"{self._lark.pattern(tags.key)} {key} {self._tagged_value(tags, schema, key != _ANY_KEY)}"

        return self._members(self._schema, member, "")

    def _tagged_value(self, tags: Tags, schema: Any, listed: bool) -> str:
        lark, end = self._lark, tags.padding + tags.end
        as_text, as_json = (
            f"{lark.pattern(opening)} {quoted(tags.padding)}"
            for opening in (tags.value, tags.json_value or tags.value)
        )
        if schema is True:
            return f"{either([as_text, as_json])} {lark.text_until(end)}"
        if not (listed and schemas.takes_bare_string(schema, self._root)):
            return f"{as_json} {self._json(schema)} {lark.exactly(end)}"
        parts = schemas.branches(schema, self._root)
        shapes = [_string_shape(part) for part in parts if part.get("type") != "null"]
        if len(shapes) < len(parts) and tags.json_value:
            null = f'{as_json} "null" {lark.exactly(end)}'
            return either([f"{as_text} {lark.text_until(end, ' | '.join(shapes))}", null])
        shapes += ['"null"'] * (len(shapes) < len(parts))
        return f"{as_text} {lark.text_until(end, ' | '.join(shapes))}"

    def literals(self, style: Literals) -> str:
        return self._object(self._schema, style, 0)

    def _object(self, schema: Schema, style: Literals, depth: int) -> str:
        def member(key: str, part: Any) -> str:
            return f"{key} {quoted(style.assign)} {self._literal(part, style, depth)}"

        opening, closing = map(quoted, style.brackets)
        return f"{opening} {self._members(schema, member, '/, ?/', sort=bool(style.quote))} {closing}"

    def _literal(self, schema: Any, style: Literals, depth: int) -> str:
        parts = schemas.branches(schema, self._root)
        self._room -= len(parts)
        if not style.quote or not parts or depth > _NESTING or self._room < 0:
            return self._json(schema)
        return self._lark.rule(either(self._marked(part, style, style.quote, depth + 1) for part in parts))

    def _marked(self, schema: Schema, style: Literals, quote: str, depth: int) -> str:
        lark, kind, rules = self._lark, schema.get("type"), schemas.keywords(schema)
        if not rules:
            kinds = ("string", "number", "boolean", "null", "array", "object")
            return either(self._marked({"type": each}, style, quote, depth) for each in kinds)
        if schemas.is_simple_string(schema):
            return f"{lark.exactly(quote)} {lark.text_until(quote, _string_shape(schema))}"
        if (
            kind == "object"
            and members_of(schema)
            and not any(map(_needs_quotes, schema.get("properties", {})))
        ):
            return self._object(schema, style, depth)
        counted = schema.get("minItems", 0) in (0, 1) and not isinstance(schema.get("items"), list)
        if kind == "array" and rules <= {"type", "items", "minItems"} and counted:
            item = self._literal(schema.get("items", True), style, depth)
            return f'"[" ({item} (/, ?/ {item})*){"" if schema.get("minItems") else "?"} "]"'
        return self._json(schema)

    def _json(self, schema: Any) -> str:
        whole = schemas.standing_alone(schema, self._root) if isinstance(schema, dict) else {}
        return self._lark.rule(json_value(whole))

    def _members(
        self, schema: Schema, member: Callable[[str, Any], str], separator: str, *, sort: bool = False
    ) -> str:
        """Only the members that the schema names, if it names any."""
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        parts = dict.fromkeys(required, others) | schema.get("properties", {})
        order = dict.fromkeys([*schema.get("properties", {}), *required])
        keys = [key for key in (sorted(order) if sort else order) if parts[key] is not False]
        if not order and others is not False:
            one = self._lark.rule(member(_ANY_KEY, others))
            return f"({one} ({separator} {one})*)?"
        written = [(self._lark.rule(member(quoted(key), parts[key])), key in required) for key in keys]
        return self._in_order(written, separator)

    def _in_order(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        as_first = after_another = ""
        for member, required in reversed(members):
            present = f"{member} {after_another}"
            as_first = self._lark.rule(
                present if required else either([present, as_first]) if as_first else f"({present})?"
            )
            after_another = self._lark.rule(
                f"({separator} {member}){'' if required else '?'} {after_another}"
            )
        return as_first


def _needs_quotes(key: str) -> bool:
    return not key.replace("-", "_").isidentifier()


def _string_shape(schema: Schema) -> str:
    if values := schemas.choices(schema):
        return " | ".join(quoted(value) or '""' for value in values)
    if schema.keys() & {"minLength", "maxLength"}:
        return f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    return ANY_TEXT
