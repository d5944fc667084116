"""Writes the grammar of a reply in llguidance's Lark: reasoning, then JSON, tool calls or free text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from peerd.engine.chat.grammar import Objection, Vocabulary
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests import chat
from peerd.protocol.requests.chat import NamedTool, ReplyForm, Tool
from peerd.protocol.requests.options import Options

Schema = dict[str, Any]

# One space at most: left free, a small model can write whitespace for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_OBJECT: Schema = {"type": "object"}
_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}
_ANYTHING = "(?s:.*)"


def write_grammar(
    options: Options, form: ReplyForm, vocabulary: Vocabulary, ids: Mapping[str, int], judge: Objection
) -> str:
    """`ids` are those of the markers that are single tokens. Raises `InvalidRequest` for a bad schema."""
    if (schema := options.json_schema) is not None:  # with no tools, the whole grammar's check is its own
        _require("json_schema", _objection(schema, judge) if options.offered_tools else _too_deep(schema))
    special = {text: token for text, token in ids.items() if vocabulary.tokens.is_special_token(token)}
    writer = _Writer(options, form, special, tagged=chat.PYTHON_TAG in ids)
    choice = options.tool_choice
    arguments = {
        tool.name: _arguments(tool, options.forces_call, judge)
        for tool in (options.tools if form.dialect else ())
        if not isinstance(choice, NamedTool) or choice.name == tool.name
    }
    grammar = writer.write(arguments)
    _require("tools" if arguments else "json_schema", judge(grammar))
    return grammar


def _require(name: str, objection: str | None) -> None:
    if objection:
        raise InvalidRequest(f"{name} cannot be enforced: {objection}. Correct or simplify the schema")


def _arguments(tool: Tool, forced: bool, judge: Objection) -> Schema:
    """A forced call follows its schema where it can, but only `strict` promises that."""
    schema = _ANY_OBJECT | tool.parameters if tool.parameters else _NO_ARGUMENTS
    if schema["type"] != "object":
        raise InvalidRequest(f"tools: the parameters of {tool.name} must have the type 'object'")
    if tool.strict:
        _require(f"tools: the parameters of {tool.name}", _objection(schema, judge))
        return schema
    return schema if forced and not _objection(schema, judge) else _ANY_OBJECT


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT}, ensure_ascii=False)


def _objection(schema: Schema, judge: Objection) -> str | None:
    return _too_deep(schema) or judge(f"start: {_json(schema)}")


def _too_deep(schema: Schema) -> str | None:
    if _reach(schema) > limits.REFERENCE_DEPTH:
        return f"its references could nest more than {limits.REFERENCE_DEPTH:,} deep"
    return None


def _reach(schema: Schema) -> int:
    """No path through distinct references is longer. A long one would overflow llguidance's stack."""
    deepest: dict[tuple[int, str], int] = {}

    def visit(node: Any, depth: int, scope: int) -> None:
        if isinstance(node, list):
            for each in node:
                visit(each, depth, scope)
        elif isinstance(node, dict):
            if isinstance(node.get("$id", node.get("id")), str):
                scope = id(node)
            if isinstance(target := node.get("$ref"), str):
                deepest[scope, target] = max(depth, deepest.get((scope, target), 0))
            for each in node.values():
                visit(each, depth + 1, scope)

    visit(schema, 1, 0)
    return sum(deepest.values())


def _embedded(schema: Schema, name: str) -> Schema:
    """With an id of its own, a schema's `#/...` references still mean what they did."""
    return schema | {"$id": f"json-schema:///{name}"}


def _containing(marker: str) -> str:
    escaped = re.escape(marker).replace("/", r"\/")
    return f"/{_ANYTHING}{escaped}{_ANYTHING}/"


class _Writer:
    def __init__(self, options: Options, form: ReplyForm, special: Mapping[str, int], tagged: bool) -> None:
        self._options = options
        self._form = form
        self._special = special
        self._tagged = tagged
        self._rules: list[str] = []

    def write(self, arguments: Mapping[str, Schema]) -> str:
        schema = self._options.json_schema
        body = self._with_calls(arguments) if arguments else _json(schema or {})
        thought = ""
        if self._form.reasoning:
            rest = f"{self._text_until('thought', chat.THINK_END)} /\\n{{1,2}}/?"
            opened = self._form.reasoning == "opened"
            thought = rest if opened else f"({self._marker(chat.THINK)} {rest})?"
        return "\n".join([f"start: {thought} body", f"body: {body}", *self._rules])

    def _marker(self, text: str) -> str:
        return f"<[{self._special[text]}]>" if text in self._special else json.dumps(text)

    def _text_until(self, name: str, marker: str) -> str:
        """Also defines `name` in capitals, as any text without the marker."""
        self._rules.append(f"{name.upper()}: /{_ANYTHING}/ & ~{_containing(marker)}")
        if marker in self._special:
            return f"{name.upper()} {self._marker(marker)}"
        self._rules.append(f"{name}[lazy]: /{_ANYTHING}/ {self._marker(marker)}")
        return name

    def _with_calls(self, arguments: Mapping[str, Schema]) -> str:
        options, dialect = self._options, self._form.dialect
        if dialect == "llama":
            return self._with_bare_call(arguments)
        marker = chat.CALL if dialect == "hermes" else chat.CALLS
        opening = self._marker(marker)
        single = self._form.one_call or isinstance(options.tool_choice, NamedTool)
        several = options.parallel_tool_calls and not single
        if dialect == "mistral-args":
            call_id = f"({self._marker(chat.CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
            call = " | ".join(
                f"{json.dumps(name)} {call_id} {self._marker(chat.ARGUMENTS)} {_json(schema)}"
                for name, schema in arguments.items()
            )
            calls = "call" + f" ({opening} call)*" * several
        else:
            call = _json({"anyOf": _call_objects(arguments, "arguments")})
            if dialect == "hermes":
                closed = f'"\\n" call "\\n" {self._marker(chat.CALL_END)}'
                calls = closed + f' ("\\n" {opening} {closed})*' * several
            else:
                calls = '" "? "[" call' + ' ("," " "? call)*' * several + ' "]"'
        self._rules += [f"call: {call}", f"calls: {calls}"]
        if options.forces_call:
            return f"{opening} calls"
        if options.json_schema is not None:
            return f"{opening} calls | {_json(options.json_schema)}"
        return f"{self._text_until('prose', marker)} calls | PROSE"

    def _with_bare_call(self, arguments: Mapping[str, Schema]) -> str:
        """Llama's templates take one call a turn, and only its first brace tells it from text."""
        options, calls = self._options, _call_objects(arguments, "parameters")
        tag = f"{self._marker(chat.PYTHON_TAG)}?" if self._tagged else ""
        if options.forces_call:
            return f"{tag} {_json({'anyOf': calls})}"
        if options.json_schema is not None:
            return f"{tag} {_json({'anyOf': [*calls, _embedded(options.json_schema, 'answer')]})}"
        self._rules.append(f"PROSE: /{_ANYTHING}/ & ~/\\s*\\{{{_ANYTHING}/ & ~{_containing(chat.PYTHON_TAG)}")
        return f"{tag} {_json({'anyOf': calls})} | PROSE"


def _call_objects(arguments: Mapping[str, Schema], key: str) -> list[Schema]:
    return [
        {
            "type": "object",
            "properties": {"name": {"const": name}, key: _embedded(schema, f"tool-{index}")},
            "required": ["name", key],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(arguments.items())
    ]
