"""Parts a reply into content, reasoning and tool calls as its tokens arrive, in time linear in its length."""

from collections.abc import Iterable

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
from peerd.protocol.text.replies.formats import HARMONY, call_format, thought_format
from peerd.protocol.text.replies.harmony import read_harmony
from peerd.protocol.text.replies.marked import read_marked
from peerd.protocol.text.replies.reader import Reader, Rule


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._reader = Reader(form)
        self._rules: Rule[None] | None = None
        thoughts, calls = thought_format(form), call_format(form)
        if form.thought_format == HARMONY:
            self._rules = read_harmony(self._reader)
        elif thoughts or calls:
            self._rules = read_marked(self._reader, thoughts, calls)

    def push(self, token: Token) -> list[Part]:
        """The token with `finish` set flushes what was held back."""
        if self._rules is None:
            return [Content(token.text)] if token.text else []
        self._reader.feed(token)
        next(self._rules, None)
        return self._reader.new_parts()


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
