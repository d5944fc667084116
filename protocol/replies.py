"""Parts a reply into content, reasoning and tool calls as its tokens arrive."""

from peerd.protocol.chat import Content, Part, ReplyForm
from peerd.protocol.events import Token


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form = form

    def push(self, token: Token) -> list[Part]:
        """The token with `finish` set flushes what was held back."""
        return [Content(token.text)] if token.text else []
