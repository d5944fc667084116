"""Writes the grammar of a reply: reasoning, then JSON, tool calls or free text, in the model's format."""

from collections.abc import Mapping
from typing import Any

from peerd.engine.chat import schemas
from peerd.engine.chat.argument_grammar import OBJECT_KEYWORDS, ArgumentGrammar, members_of
from peerd.engine.chat.grammar import Objection, Vocabulary
from peerd.engine.chat.lark import NO_OBJECT, Lark, either, json_value, quoted
from peerd.engine.chat.schemas import Schema
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.requests import chat
from peerd.protocol.requests.chat import NamedTool, ReplyForm, Tool
from peerd.protocol.requests.options import Options
from peerd.protocol.text.replies import formats
from peerd.protocol.text.replies.formats import CallFormat, Envelope, Literals, Tags

_ANY_OBJECT: Schema = {"type": "object"}
_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}


def write_grammar(
    options: Options, form: ReplyForm, vocabulary: Vocabulary, ids: Mapping[str, int], judge: Objection
) -> str:
    """`ids` are those of the markers that are single tokens. Raises `InvalidRequest` for a bad schema."""
    answer = None if options.json_schema is None else schemas.enforceable(options.json_schema)
    if answer is not None:  # with no tools, the whole grammar's check is its own
        _require("json_schema", _objection(answer, judge) if options.offered_tools else _too_deep(answer))
    lark = Lark({text: token for text, token in ids.items() if vocabulary.tokens.is_special_token(token)})
    calls, choice = formats.call_format(form), options.tool_choice
    by_member = calls is not None and isinstance(calls.body, Tags | Literals)
    arguments = {
        tool.name: _arguments(tool, options.forces_call, by_member, judge)
        for tool in (options.offered_tools if form.tools else ())
        if not isinstance(choice, NamedTool) or choice.name == tool.name
    }
    writer = _Writer(lark, options, form, answer, arguments)
    harmony = form.thought_format == formats.HARMONY
    grammar = lark.write(writer.harmony() if harmony else writer.marked(calls, chat.PYTHON_TAG in ids))
    _require("tools" if arguments else "json_schema", judge(grammar))
    return grammar


def _require(name: str, objection: str | None) -> None:
    if objection:
        raise InvalidRequest(f"{name} cannot be enforced: {objection}. Correct or simplify the schema")


def _arguments(tool: Tool, forced: bool, by_member: bool, judge: Objection) -> Schema:
    """A forced call follows its schema where it can, but only `strict` promises that."""
    schema = schemas.enforceable(tool.parameters) if tool.parameters else _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise InvalidRequest(f"tools: the parameters of {tool.name} must have the type 'object'")
    whole = (schemas.resolved(schema, schema) or schema) if by_member else schema
    schema = (
        _ANY_OBJECT
        | {key: value for key, value in schema.items() if whole is schema or key != "$ref"}
        | whole
    )
    if tool.strict:
        name = f"tools: the parameters of {tool.name}"
        _require(name, _objection(schema, judge))
        if by_member and not members_of(schema):
            extra = ", ".join(sorted(schemas.keywords(schema) - OBJECT_KEYWORDS))[:100]
            _require(name, f"this model writes arguments one by one, so {extra} cannot be at the top")
        return schema
    for candidate in (schema, schemas.loosened(schema)) if forced else ():
        if not _objection(candidate, judge):
            return candidate
    return _ANY_OBJECT


def _objection(schema: Schema, judge: Objection) -> str | None:
    return _too_deep(schema) or judge(f"start: {json_value(schema)}")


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


class _Writer:
    def __init__(
        self,
        lark: Lark,
        options: Options,
        form: ReplyForm,
        answer: Schema | None,
        arguments: Mapping[str, Schema],
    ) -> None:
        self._lark = lark
        self._options = options
        self._form = form
        self._answer = answer
        self._arguments = arguments

    def harmony(self) -> str:
        """A call ends the turn, so there is one at most."""
        lark = self._lark
        channel, message = lark.exactly(formats.CHANNEL), lark.exactly(formats.MESSAGE)
        as_json = f'(" " ({lark.exactly(formats.CONSTRAIN)} " "?)? "json")? {message}'
        aside = f"{message} {lark.text_until(formats.END)} {lark.exactly(formats.NEXT_MESSAGE)}"
        opening = f'({channel} "analysis" {aside})?'
        endings = []
        for name, schema in self._arguments.items():
            to = quoted(f" {formats.RECIPIENT}{name}")
            header = either([f'{channel} "commentary" {to}', f'{to} {channel} "commentary"'])
            endings.append(f"{header} {as_json} {json_value(schema)}")
        if self._answer is not None and not self._options.forces_call:
            endings.append(f'{channel} "final" {as_json} {json_value(self._answer)}')
        elif not self._options.forces_call:
            opening += f' ({channel} "commentary" {aside})?'
            endings.append(f'{channel} "final" {message} {lark.text([formats.END, *formats.TURN_ENDS])}')
        return f"{opening} {either(endings)}"

    def marked(self, calls: CallFormat | None, tagged: bool) -> str:
        lark, thoughts, thought = self._lark, formats.thought_format(self._form), ""
        if thoughts and (state := self._form.reasoning_state):
            rest = f"{lark.text_until(thoughts.end)} /\\n{{1,2}}/?"
            thought = rest if state == "opened" else f'("\\n"? {lark.exactly(thoughts.start)} {rest})?'
        framing = thoughts.framing[:2] if thoughts and thoughts.framing else ("", "")
        before, after = (marker and f"({lark.exactly(marker)})?" for marker in framing)
        if calls and not self._arguments and self._answer is None:
            body = f"{before} {self._prose(calls)} {after}"
        elif not (calls and self._arguments):
            body = f"{before} {json_value(self._answer or {})} {after}"
        elif calls.triggers:
            body = self._with_calls(calls, before, after)
        else:
            body = self._with_bare_call(calls, tagged)
        return f"{thought} {lark.rule(body)}"

    def _prose(self, calls: CallFormat) -> str:
        """Text in which no call begins."""
        return (
            self._lark.text(calls.triggers)
            if calls.triggers
            else self._lark.text([chat.PYTHON_TAG], NO_OBJECT)
        )

    def _with_calls(self, calls: CallFormat, before: str, after: str) -> str:
        lark, options = self._lark, self._options
        single = calls.single or self._form.one_call or isinstance(options.tool_choice, NamedTool)
        trigger, *others = calls.triggers
        call = lark.rule(f"{self._body(calls)} {lark.pattern(calls.end)}")
        more = f"({lark.pattern(calls.between + calls.start[0], calls.id)} {call})*"
        beginning = lark.pattern((calls.opening + calls.start[0]).removeprefix(trigger), calls.id)
        closing = lark.pattern(calls.closing.rstrip())
        several = options.parallel_tool_calls and not single
        rest = lark.rule(f"{beginning} {call} {more * several} {closing} /\\n/?")
        if options.forces_call:
            return f"{lark.exactly(trigger)} {rest}"
        if self._answer is not None:
            return f"{lark.exactly(trigger)} {rest} | {before} {json_value(self._answer)} {after}"
        return f"{lark.text_until(trigger, without=others)} {rest} | {before} {self._prose(calls)} {after}"

    def _body(self, calls: CallFormat) -> str:
        lark, body = self._lark, calls.body
        if isinstance(body, Envelope):
            return lark.rule(json_value({"anyOf": self._envelopes(calls, body)}))
        after_name = " | ".join(lark.pattern(pattern, calls.id) for pattern in calls.after_name)
        alternatives = []
        for name, schema in self._arguments.items():
            if isinstance(body, Tags):
                arguments = ArgumentGrammar(lark, schema).tags(body)
            elif isinstance(body, Literals):
                arguments = ArgumentGrammar(lark, schema).literals(body)
            else:
                arguments = json_value(schema)
            alternatives.append(f"{quoted(name)} {lark.rule(after_name)} {arguments}")
        return either(alternatives)

    def _with_bare_call(self, calls: CallFormat, tagged: bool) -> str:
        """Llama's templates take one call a turn, and only its first brace tells it from text."""
        assert isinstance(calls.body, Envelope)
        objects = self._envelopes(calls, calls.body)
        call, tag = json_value({"anyOf": objects}), self._lark.exactly(chat.PYTHON_TAG)
        if self._answer is not None and not self._options.forces_call:
            untagged = json_value({"anyOf": [*objects, _embedded(self._answer, "answer")]})
            return f"{tag} {call} | {untagged}" if tagged else untagged
        call = f"{tag}? {call}" if tagged else call
        return call if self._options.forces_call else f"{call} | {self._prose(calls)}"

    def _envelopes(self, calls: CallFormat, keys: Envelope) -> list[Schema]:
        call_id: Schema = {"type": "string", "pattern": f"^{calls.id}$"}
        optional = {"id": call_id} if calls.id == formats.MISTRAL_ID else {}
        envelopes = []
        for index, (name, schema) in enumerate(self._arguments.items()):
            members = {keys.id: call_id} if keys.id else {}
            members |= {keys.name: {"const": name}, keys.arguments: _embedded(schema, f"tool-{index}")}
            envelopes.append(_NO_ARGUMENTS | {"properties": members | optional, "required": list(members)})
        return envelopes
