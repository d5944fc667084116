"""Parts a reply into content, reasoning and tool calls as its tokens arrive.

The rules are generators that pause until more text has come, so it cannot matter where tokens end.
"""

import hashlib
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

import msgspec

from peerd.protocol.requests import chat
from peerd.protocol.requests.chat import (
    CallArguments,
    CallStarted,
    ChatMessage,
    Content,
    Part,
    Reasoning,
    ReplyForm,
    ToolCall,
)
from peerd.protocol.requests.events import Token

Result = TypeVar("Result")
Rule = Generator[None, None, Result]

# A special token has no text. It is read as a lone surrogate, which no model can spell.
_STAND_INS = {marker: chr(0xD800 + index) for index, marker in enumerate(chat.MARKERS)}
_WITHOUT_STAND_INS = dict.fromkeys(map(ord, _STAND_INS.values()))
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_CALL_KEYS = ('"name"', '"type"', '"id"', *_ARGUMENT_KEYS)
_SPACES = frozenset(" \t\r\n")


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._markers = {m: _STAND_INS[m] if m in form.special.values() else m for m in chat.MARKERS}
        self._held = ""  # what no part has yet
        self._at = 0  # how much of that the rules have read
        self._ended = False
        self._calls = 0
        self._parts: list[Part] = []
        self._rules = self._reply()

    def push(self, token: Token) -> list[Part]:
        """The token with `finish` set flushes what was held back."""
        if not (self._form.dialect or self._form.reasoning):
            return [Content(token.text)] if token.text else []
        self._held += token.text + _STAND_INS.get(self._form.special.get(token.id, ""), "")
        self._ended = token.finish is not None
        next(self._rules, None)
        parts, self._parts = self._parts, []
        return parts

    def _reply(self) -> Rule[None]:
        if self._form.reasoning:
            yield from self._skip_spaces()
            if (yield from self._marker(chat.THINK)) or self._form.reasoning == "opened":
                yield from self._reasoning()
            self._at = 0
        if self._form.dialect == "llama":
            yield from self._bare_calls()
        while True:
            calls = self._calls
            yield from self._skip_spaces()
            if not (yield from self._marked_calls()):
                if not (yield from self._peek()):
                    break
                self._at += 1
            self._add(Content(self._take()))
            if self._calls > calls:
                yield from self._drop_spaces()
        self._add(Content(self._take()))

    def _reasoning(self) -> Rule[None]:
        yield from self._drop_spaces()
        while True:
            yield from self._skip_spaces()
            if (yield from self._marker(chat.THINK_END)) or not (yield from self._peek()):
                yield from self._drop_spaces()
                return
            self._at += 1
            self._add(Reasoning(self._take()))

    def _bare_calls(self) -> Rule[None]:
        while True:
            yield from self._skip_spaces()
            yield from self._marker(chat.PYTHON_TAG)
            if not (yield from self._call_object()):
                self._at = 0
                return
            yield from self._drop_spaces()
            yield from self._literal(";")

    def _marked_calls(self) -> Rule[bool]:
        """Whether a marker came. What follows it is left as read, unless it is a call."""
        dialect = self._form.dialect
        if dialect in (None, "llama"):
            return False
        if not (yield from self._marker(chat.CALL if dialect == "hermes" else chat.CALLS)):
            return False
        if dialect == "hermes":
            if (yield from self._call_object()):
                yield from self._drop(self._markers[chat.CALL_END])
        elif (yield from self._symbol("[")):
            while (yield from self._call_object()):
                if not (yield from self._drop(",")):
                    yield from self._drop("]")
                    break
        else:
            yield from self._named_call()
        return True

    def _named_call(self) -> Rule[None]:
        name = yield from self._word()
        if (yield from self._marker(chat.CALL_ID)):
            yield from self._word()
        if name in self._form.tools and (yield from self._marker(chat.ARGUMENTS)):
            yield from self._skip_spaces()
            if (yield from self._peek()) == "{":
                yield from self._stream_call(name)

    def _call_object(self) -> Rule[bool]:
        """Streams the arguments if the name comes first, as it nearly always does."""
        name, arguments, separator = None, None, "{"
        while (yield from self._symbol(separator)):
            separator = ","
            key = yield from self._value()
            if key not in _CALL_KEYS or not (yield from self._symbol(":")):
                return False
            yield from self._skip_spaces()
            if key in _ARGUMENT_KEYS and name and (yield from self._peek()) == "{":
                yield from self._stream_call(name)
                yield from self._close_object()
                return True
            value = yield from self._value()
            if key == '"name"' and (name := _parsed(value)) not in self._form.tools:
                return False
            if key in _ARGUMENT_KEYS:
                arguments = text if isinstance(text := _parsed(value), str) else value
        if arguments is None and self._form.dialect != "llama":
            arguments = "{}"
        if not (
            name and arguments and isinstance(_parsed(arguments), dict) and (yield from self._symbol("}"))
        ):
            return False
        self._start_call(name)
        self._add(CallArguments(self._calls - 1, arguments))
        return True

    def _close_object(self) -> Rule[None]:
        while (
            (yield from self._symbol(",")) and (yield from self._value()) and (yield from self._symbol(":"))
        ):
            yield from self._value()
        if (yield from self._symbol("}")):
            self._take()

    def _start_call(self, name: str) -> None:
        self._take()
        digest = hashlib.sha256(f"{self._form.nonce}/{self._calls}".encode()).hexdigest()
        self._parts.append(CallStarted(self._calls, f"call_{digest[:24]}", name))
        self._calls += 1

    def _stream_call(self, name: str) -> Rule[None]:
        self._start_call(name)
        yield from self._value(streamed=True)

    def _value(self, *, streamed: bool = False) -> Rule[str]:
        """Reads to the end of a JSON string, object or array, or to a marker that cuts it short."""
        yield from self._skip_spaces()
        start, depth, quoted, escaped = self._at, 0, False, False
        while letter := (yield from self._peek()):
            if quoted:
                quoted, escaped = escaped or letter != '"', letter == "\\" and not escaped
            elif letter == "<" or ord(letter) in _WITHOUT_STAND_INS or not (depth or letter in '"{['):
                break
            else:
                quoted = letter == '"'
                depth += (letter in "{[") - (letter in "}]")
            self._at += 1
            if streamed:
                self._add(CallArguments(self._calls - 1, self._take()))
            if not (depth or quoted):
                break
        return self._held[start : self._at]

    def _word(self) -> Rule[str]:
        start = self._at
        while (letter := (yield from self._peek())).isalnum() or letter in ("_", "-", ".", ":"):
            self._at += 1
        return self._held[start : self._at]

    def _peek(self, ahead: int = 0) -> Rule[str]:
        """Empty at the end of the reply."""
        while self._at + ahead >= len(self._held) and not self._ended:
            yield
        return self._held[self._at + ahead : self._at + ahead + 1]

    def _literal(self, text: str) -> Rule[bool]:
        for ahead, letter in enumerate(text):
            if (yield from self._peek(ahead)) != letter:
                return False
        self._at += len(text)
        return True

    def _marker(self, marker: str) -> Rule[bool]:
        return self._literal(self._markers[marker])

    def _symbol(self, text: str) -> Rule[bool]:
        yield from self._skip_spaces()
        return (yield from self._literal(text))

    def _drop(self, text: str) -> Rule[bool]:
        if found := (yield from self._symbol(text)):
            self._take()
        return found

    def _skip_spaces(self) -> Rule[None]:
        while (yield from self._peek()) in _SPACES:
            self._at += 1

    def _drop_spaces(self) -> Rule[None]:
        yield from self._skip_spaces()
        self._take()

    def _take(self) -> str:
        taken, self._held, self._at = self._held[: self._at], self._held[self._at :], 0
        return taken.translate(_WITHOUT_STAND_INS)

    def _add(self, part: Content | Reasoning | CallArguments) -> None:
        last = self._parts[-1] if self._parts else None
        if isinstance(last, type(part)):
            self._parts[-1] = msgspec.structs.replace(part, text=last.text + part.text)
        elif part.text:
            self._parts.append(part)


def _parsed(text: str) -> Any:
    """None unless it is JSON in valid Unicode."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def message_of(parts: Iterable[Part]) -> ChatMessage:
    """The assistant's turn, as it goes back into `messages`."""
    content, reasoning = [], []
    calls: list[tuple[CallStarted, list[str]]] = []
    for part in parts:
        match part:
            case Content(text):
                content.append(text)
            case Reasoning(text):
                reasoning.append(text)
            case CallStarted():
                calls.append((part, []))
            case CallArguments(index, text):
                calls[index][1].append(text)
    return ChatMessage(
        "assistant",
        "".join(content),
        reasoning="".join(reasoning) or None,
        tool_calls=tuple(ToolCall(call.id, call.name, "".join(pieces)) for call, pieces in calls),
    )
