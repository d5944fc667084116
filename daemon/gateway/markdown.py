"""Parses the page's answers into trees, so that a browser never has to read a model's text as markup."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

import msgspec
import trio
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.token import Token
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from peerd.daemon.gateway.error_bodies import ApiError, json_response
from peerd.protocol import limits

# A tag, its properties, and then its children: strings and other trees.
Tree = list[Any]

_UNSETTLED_BLOCKS = 2  # an unfinished line may yet join the last block to the one before
_DEPTH = 32
_TABLE_TOKENS = 30_000
_LINE_END = re.compile(r"\r\n?|\n")


def _bounded_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Short rows are filled up, so a few bytes can make thousands of cells. Later tables then stay text."""
    return len(state.tokens) < _TABLE_TOKENS and table(state, start, end, silent)


_PARSER = MarkdownIt("js-default").disable("reference")  # a definition could change any earlier block
_PARSER.block.ruler.at("table", _bounded_table, {"alt": ["paragraph"]})


class Parsed(msgspec.Struct, frozen=True):
    settled: list[Tree]  # no further text can change these
    unsettled: list[Tree]
    rest: str  # the source of the latter, to send again with what follows


def parse(text: str) -> Parsed:
    tokens = _PARSER.parse(text)
    first_lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
    blocks = _trees(tokens)
    if (settled := len(blocks) - _UNSETTLED_BLOCKS) <= 0:
        return Parsed([], blocks, text)
    start = next(islice(_LINE_END.finditer(text), first_lines[settled] - 1, None)).end()
    return Parsed(blocks[:settled], blocks[settled:], text[start:])


def _flat(tokens: Iterable[Token]) -> Iterable[Token]:
    for token in tokens:
        yield from (token.children or ()) if token.type == "inline" else [token]


def _trees(tokens: list[Token]) -> list[Tree]:
    root: Tree = []
    open_trees, address = [root], ""
    for token in _flat(tokens):
        if token.hidden:  # the paragraphs of a tight list
            continue
        parent = open_trees[-1]
        if token.type == "link_open":
            address = "" if token.markup == "autolink" else _beside(token.attrs["href"])
        elif token.type == "link_close":
            parent.append(address)
        elif token.nesting < 0:
            open_trees.pop()
        elif token.nesting == 0:
            parent.append(_leaf(token))
        elif len(open_trees) > _DEPTH:
            open_trees.append(parent)
        else:
            open_trees.append([token.tag, _properties(token)])
            parent.append(open_trees[-1])
    return root


def _beside(address: object) -> str:
    """Links and images are only spelled out, since following one is a request to another host."""
    return f" ({_PARSER.normalizeLinkText(str(address))})"


def _properties(token: Token) -> dict[str, object]:
    if token.type == "ordered_list_open":
        return {"start": token.attrs.get("start", 1)}
    return {"align": str(style).partition(":")[2]} if (style := token.attrs.get("style")) else {}


def _leaf(token: Token) -> Tree | str:
    match token.type:
        case "fence" | "code_block":
            return ["pre", {"language": next(iter(token.info.split()), "")}, token.content]
        case "code_inline":
            return ["code", {}, token.content]
        case "hr" | "hardbreak" | "softbreak":
            return [token.tag, {}]
        case "image":
            return token.content + _beside(token.attrs["src"])
        case _:
            return token.content


def markdown_route() -> Route:
    one_at_a_time = trio.CapacityLimiter(1)

    async def markdown(request: Request) -> Response:
        if len(body := await request.body()) > limits.MARKDOWN_BYTES:
            limit = f"{limits.MARKDOWN_BYTES:,} bytes"
            raise ApiError(413, "request_too_large", f"the text is over {limit}; send it in parts")
        text = body.decode(errors="replace")
        return json_response(await trio.to_thread.run_sync(parse, text, limiter=one_at_a_time))

    return Route("/markdown", markdown, methods=["POST"])
