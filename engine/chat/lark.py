"""Collects the rules of a grammar in llguidance's Lark, and spells the patterns of the table of formats."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from peerd.engine.chat.schemas import Schema
from peerd.protocol.text.replies.formats import ID, split_at_markers

# One space at most: left free, a small model can write whitespace for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANYTHING = "(?s:.*)"
ANY_TEXT = f"/{_ANYTHING}/"
NO_OBJECT = rf"{ANY_TEXT} & ~/\s*\{{{_ANYTHING}/"


def json_value(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT}, ensure_ascii=False)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the markers that no text can spell."""
        self._special = special
        self._names: dict[tuple[str, str], str] = {}

    def write(self, start: str) -> str:
        rules = (f"{name}{attribute}: {body}" for (attribute, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, *, lazy: bool = False) -> str:
        return self._names.setdefault(("[lazy]" * lazy, body.strip() or '""'), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault((" ", body), f"T{len(self._names)}")

    def exactly(self, text: str) -> str:
        pieces = split_at_markers(text, self._special)
        return " ".join(
            f"<[{self._special[piece]}]>" if index % 2 else quoted(piece)
            for index, piece in enumerate(pieces)
        ).strip()

    def pattern(self, pattern: str, call_id: str = "") -> str:
        """Templates of one format differ in their white space, so the model chooses it."""
        pieces = filter(None, re.split(rf"(\s+|{re.escape(ID)})", pattern))
        return " ".join(
            f"/{call_id}/"
            if piece == ID
            else r"/\n{1,2} {0,4}| /?"
            if piece.isspace()
            else self.exactly(piece)
            for piece in pieces
        )

    def text(self, without: Sequence[str], shape: str = ANY_TEXT) -> str:
        shunned = (re.escape(marker).replace("/", r"\/") for marker in without)
        return self.terminal(
            f"({shape})" + "".join(f" & ~/{_ANYTHING}{each}{_ANYTHING}/" for each in shunned)
        )

    def text_until(self, end: str, shape: str = ANY_TEXT, without: Sequence[str] = ()) -> str:
        """Text of that shape, and then `end`."""
        text = self.text([end.strip(), *without], shape)
        plain, *marked = split_at_markers(end, self._special)
        if not marked:
            return self.rule(f"{text} {quoted(end)}", lazy=True)
        return f"{self.terminal(f'{text} {quoted(plain)}')} {self.exactly(''.join(marked))}"
