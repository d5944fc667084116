"""The tools of `/v1/responses`. Our models know only functions, so every other kind is offered as one."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from peerd.daemon.gateway.error_bodies import unsupported
from peerd.daemon.gateway.openai.fields import function_of
from peerd.daemon.gateway.reading import convert
from peerd.protocol.errors import DECODE_ERRORS
from peerd.protocol.requests.chat import Tool
from peerd.protocol.requests.options import show

SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}

_Name = Annotated[str, msgspec.Meta(min_length=1)]


class Offer(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tool as the model sees it, and what the client calls it."""

    function: Tool
    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "tool_search"] = "function"


class _Namespace(msgspec.Struct):
    name: _Name
    tools: list[dict[str, Any]]
    description: str | None = None


class _Format(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


class _Custom(msgspec.Struct):
    name: _Name
    description: str | None = None
    format: _Format | None = None


class _Named(msgspec.Struct):
    name: _Name
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return (
        f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name
    )


def read_offers(tools: list[dict[str, Any]], path: str) -> Iterator[Offer]:
    for index, tool in enumerate(tools):
        where = f"{path}[{index}]"
        if tool.get("type") == "namespace":
            yield from _members(convert(tool, _Namespace, where), where)
        elif not _is_left_out(tool):
            yield _offer(tool, where)


def read_choice(choice: str | dict[str, Any]) -> Any:
    """The same choice among the functions that the model is offered."""
    if isinstance(choice, str):
        return choice
    kind, path = choice.get("type"), "tool_choice"
    if kind == "allowed_tools" and "tools" in choice:
        allowed = convert(choice["tools"], list[dict[str, Any]], f"{path}.tools")
        return choice | {
            "tools": [{"name": each.function.name} for each in read_offers(allowed, f"{path}.tools")]
        }
    if kind in ("function", "custom") and "name" in choice:
        named = convert(choice, _Named, path)
        return {"name": flat_name(named.namespace, named.name)}
    return choice


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """A model may give the one argument another name, or write the bare text."""
    try:
        given = msgspec.json.decode(arguments, type=dict[str, Any])
    except DECODE_ERRORS:
        return arguments
    texts = [given["input"]] if "input" in given else list(given.values())
    return texts[0] if len(texts) == 1 and isinstance(texts[0], str) else arguments


def _is_left_out(tool: dict[str, Any]) -> bool:
    """Codex adds a web search unasked. A hosted tool search would find only what the model already has."""
    if tool.get("type") == "web_search":
        return "external_web_access" in tool  # which tells Codex's from one that a program wants
    return tool.get("type") == SEARCH and tool.get("execution") != "client"


def _members(namespace: _Namespace, path: str) -> Iterator[Offer]:
    """The namespace's description is given once, with its first tool."""
    for index, tool in enumerate(namespace.tools):
        offer = _offer(tool, f"{path}.tools[{index}]")
        description = _paragraphs(None if index else namespace.description, offer.function.description)
        name = flat_name(namespace.name, offer.name)
        function = msgspec.structs.replace(offer.function, name=name, description=description)
        yield Offer(function, offer.name, namespace.name, offer.kind)


def _offer(tool: dict[str, Any], path: str) -> Offer:
    match tool.get("type", "function"):
        case "function":
            function = function_of(tool, path)
            return Offer(function, function.name)
        case "custom":
            custom = convert(tool, _Custom, path)
            how, form = "Give this tool its whole text as the argument `input`.", custom.format or _Format()
            grammar = form.definition and f"That text follows this {form.syntax} grammar:\n{form.definition}"
            description = _paragraphs(custom.description, how, grammar)
            return Offer(Tool(custom.name, description, _FREE_TEXT), custom.name, kind="custom")
        case "tool_search":
            function = function_of(tool | {"type": "function", "name": SEARCH}, path)
            return Offer(function, SEARCH, kind="tool_search")
        case kind:
            raise unsupported(path, f"the model knows no tool of type {show(kind)}. Offer it as a function")


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
