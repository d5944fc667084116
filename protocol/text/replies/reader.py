"""A place in a reply that is still arriving, and the parts made of it so far.

Rules are generators that pause until more text has come, so it cannot matter where tokens end.
"""

import hashlib
import re
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TypeVar

from peerd.protocol.requests.chat import (
    TOOL_NAME,
    CallArguments,
    CallStarted,
    Content,
    Part,
    Reasoning,
    ReplyForm,
)
from peerd.protocol.requests.events import FinishReason, Token
from peerd.protocol.text.replies.formats import ID, split_at_markers, words

Result = TypeVar("Result")
Rule = Generator[None, None, Result]

# A special token has no text. It is read as a lone surrogate, which no model can spell.
STAND_INS = range(0xD800, 0xE000)
_WITHOUT_STAND_INS = dict.fromkeys(STAND_INS)
_SPACES = frozenset(" \t\r\n")


class Reader:
    def __init__(self, form: ReplyForm) -> None:
        self.form = form
        self.at = 0  # how many letters the rules have read
        self.calls = 0
        self._taken = 0  # how many of those are in a part, or dropped
        self._letters: list[str] = []
        self._finish: FinishReason | None = None
        self._stand_ins = dict(zip(form.special.values(), map(chr, STAND_INS), strict=False))
        self._spellings: dict[str, list[str]] = {}
        self._runs: list[tuple[type[Part], Callable[[str], Part], list[str]]] = []

    def feed(self, token: Token) -> None:
        self._letters += token.text + self._stand_ins.get(self.form.special.get(token.id, ""), "")
        self._finish = token.finish

    def new_parts(self) -> list[Part]:
        runs, self._runs = self._runs, []
        return [make("".join(pieces)) for _, make, pieces in runs]

    def add_content(self, text: str) -> None:
        self._add(Content, Content, text)

    def add_reasoning(self, text: str) -> None:
        self._add(Reasoning, Reasoning, text)

    def add_arguments(self, text: str) -> None:
        self._add(CallArguments, partial(CallArguments, self.calls - 1), text)

    def may_call(self, name: object, *, marked: bool = True) -> bool:
        """A marked call of a tool that was not offered is a call too, so that its caller can say so."""
        if name in self.form.tools:
            return True
        named = isinstance(name, str) and re.fullmatch(TOOL_NAME, name) and name.strip(".:-_")
        return bool(marked and named and self.form.tools)

    def start_call(self, name: str) -> None:
        self.take()
        digest = hashlib.sha256(f"{self.form.nonce}/{self.calls}".encode()).hexdigest()
        self._runs.append((CallStarted, partial(CallStarted, self.calls, f"call_{digest[:24]}"), [name]))
        self.calls += 1

    def _add(self, kind: type[Part], make: Callable[[str], Part], text: str) -> None:
        if self._runs and self._runs[-1][0] is kind:
            self._runs[-1][2].append(text)
        elif text:
            self._runs.append((kind, make, [text]))

    def since(self, start: int) -> str:
        """With its stand-ins."""
        return "".join(self._letters[start : self.at])

    def take(self) -> str:
        start, self._taken = self._taken, self.at
        return self.since(start).translate(_WITHOUT_STAND_INS)

    def peek(self, ahead: int = 0) -> Rule[str]:
        """Empty at the end of the reply."""
        while self.at + ahead >= len(self._letters):
            if self._finish:
                return ""
            yield
        return self._letters[self.at + ahead]

    def has_stopped(self) -> Rule[bool]:
        """Whether the model ended its reply here, and no limit did."""
        return not (yield from self.peek()) and self._finish == "stop"

    def literal(self, text: str) -> Rule[bool]:
        for ahead, letter in enumerate(text):
            if (yield from self.peek(ahead)) != letter:
                return False
        self.at += len(text)
        return True

    def match(self, *patterns: str, spaces_first: bool = True) -> Rule[bool]:
        """Reads the first of the patterns that is next, or nothing."""
        start = self.at
        for pattern in patterns:
            for index, word in enumerate(self._spelt(pattern)):
                if index or spaces_first:
                    yield from self.skip_spaces()
                if not (yield from self.word() if word == ID else self.literal(word)):
                    self.at = start
                    break
            else:
                return True
        return False

    def sees(self, *patterns: str) -> Rule[bool]:
        start = self.at
        found = yield from self.match(*patterns)
        self.at = start
        return found

    def drop(self, *patterns: str) -> Rule[bool]:
        if found := (yield from self.match(*patterns)):
            self.take()
        return found

    def word(self) -> Rule[str]:
        start = self.at
        while (letter := (yield from self.peek())).isalnum() or letter in ("_", "-", ".", ":"):
            self.at += 1
        return self.since(start)

    def skip_spaces(self) -> Rule[None]:
        while (yield from self.peek()) in _SPACES:
            self.at += 1

    def drop_spaces(self) -> Rule[None]:
        yield from self.skip_spaces()
        self.take()

    def pass_on(self, add: Callable[[str], None], ends: Iterable[str]) -> Rule[None]:
        """Hands on text as far as one of `ends`, which is dropped with the spaces before it."""
        while True:
            yield from self.skip_spaces()
            if (yield from self.drop(*ends)) or not (yield from self.peek()):
                return
            self.at += 1
            add(self.take())

    def _spelt(self, pattern: str) -> list[str]:
        if pattern not in self._spellings:
            self._spellings[pattern] = [
                "".join(
                    self._stand_ins.get(piece, piece) for piece in split_at_markers(word, self._stand_ins)
                )
                for word in words(pattern)
            ]
        return self._spellings[pattern]
