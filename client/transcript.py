"""The tokens that a caller has, which is all that another entry needs to go on."""

from dataclasses import dataclass, field

import msgspec

from peerd.protocol.requests.events import Token
from peerd.protocol.wire.messages import Generate


@dataclass
class Transcript:
    tokens: list[int] = field(default_factory=list)
    unsettled: int = 0
    shown: int = 0
    answered: int = 0

    @classmethod
    def before(cls, request: Generate) -> "Transcript":
        return cls(list(request.history), request.unsettled, request.shown, request.answered)

    def add_prompt(self, ids: list[int]) -> None:
        if ids:
            self.tokens += ids
            self.unsettled = self.shown = self.answered = 0

    def add(self, token: Token) -> None:
        self.tokens.append(token.id)
        self.answered += 1
        self.unsettled = self.unsettled + 1 if token.holding else 0
        self.shown = self.shown + len(token.text) if token.holding else 0

    def continued_by(self, request: Generate) -> Generate:
        return msgspec.structs.replace(
            request,
            history=list(self.tokens),
            unsettled=self.unsettled,
            shown=self.shown,
            answered=self.answered,
        )
