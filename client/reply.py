"""One reply to a prompt, which may span several calls of a session."""

import msgspec

from peerd.protocol.requests.chat import ChatMessage, Part, ReplyForm
from peerd.protocol.requests.events import FinishReason, Token
from peerd.protocol.requests.options import Options
from peerd.protocol.text.replies import ReplyParser, message_of
from peerd.protocol.wire.messages import Accepted

_SHAPING = ("json_schema", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")


class Reply:
    def __init__(self, options: Options) -> None:
        self.grammar: str | None = None
        self.open_form = ReplyForm()  # by which a call that goes on is parsed
        self._options = options
        self._form = ReplyForm()
        self._parser = ReplyParser(self._form)
        self._tokens: list[Token] = []

    def is_shaped_by(self, options: Options) -> bool:
        return all(getattr(options, name) == getattr(self._options, name) for name in _SHAPING)

    def accept(self, accepted: Accepted) -> None:
        self.grammar = accepted.grammar
        if accepted.prompt:
            self._form, self._parser = accepted.form, ReplyParser(accepted.form)
            self.open_form = accepted.form

    def add(self, token: Token, *, may_go_on: bool) -> list[Part]:
        self._tokens.append(Token(token.id, token.text))
        if may_go_on and token.finish == "length":  # the next call may complete a marker
            return self._parser.push(self._tokens[-1])
        parts = self._parser.push(token)
        if token.finish:
            self.open_form, self._parser = ReplyForm(), ReplyParser(ReplyForm())
        return parts

    def message(self, finish: FinishReason) -> ChatMessage:
        """Parsed afresh, so that it has what `add` holds back for a later call."""
        parser = ReplyParser(self._form)
        last = [msgspec.structs.replace(token, finish=finish) for token in self._tokens[-1:]]
        return message_of(part for token in self._tokens[:-1] + last for part in parser.push(token))
