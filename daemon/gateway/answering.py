"""Turns the events of a request's sessions into one HTTP response, whole or streamed."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import trio
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from structlog.typing import FilteringBoundLogger

from peerd.daemon.gateway.choices import Choice, Choices
from peerd.daemon.gateway.error_bodies import ApiError, invalid, json_response
from peerd.daemon.gateway.framing import Framing
from peerd.protocol import limits
from peerd.protocol.requests.chat import Part
from peerd.protocol.requests.events import Done, Error, Progress, PromptScores, Route, Token, Waiting
from peerd.protocol.wire.messages import Accepted, LinkLost

Json = dict[str, Any]

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_EVENTS_PER_WRITE = 64
_AT_ONCE = "peerd-stream-at-once"  # for a client that would rather hear why it waits than get a status


class ReplyShape(Protocol):
    """One endpoint's shapes. All but `whole` give the events of a stream, and are called in either case."""

    @property
    def framing(self) -> Framing: ...

    def opened(self, choices: Sequence[Choice]) -> Iterable[Json]: ...

    def grown(self, choice: Choice, parts: list[Part], scored: list[Token]) -> Iterable[Json]: ...

    def finished(self, choice: Choice) -> Iterable[Json]: ...

    def closed(self, choices: Sequence[Choice]) -> Iterable[Json]: ...

    def failed(self, error: ApiError) -> Iterable[Json]: ...

    def whole(self, choices: Sequence[Choice]) -> Json: ...


class Answering:
    """Raises `ApiError` for as long as a status can still be sent."""

    def __init__(
        self, generation: Choices, reply: ReplyShape, log: FilteringBoundLogger, stream: bool
    ) -> None:
        self._generation = generation
        self._reply, self._framing = reply, reply.framing
        self._log = log
        self._stream = stream
        self._choices = list(generation.choices.values())
        self._unfinished = len(self._choices)
        self._routed = False
        self._kept_scores = 0
        self._unsent: list[bytes] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._write(self._reply.opened(self._choices))
        if not self._stream:
            while self._unfinished:
                await self._take_events()
            if any(choice.scored for choice in self._choices):  # may be large enough to delay heartbeats
                whole = await trio.to_thread.run_sync(self._whole)
            else:
                whole = self._whole()
            return await whole(scope, receive, send)
        at_once = _AT_ONCE in Headers(scope=scope)
        while self._generation.unaccepted or (self._unfinished and not self._routed and not at_once):
            await self._take_events()
        headers = [(b"content-type", self._framing.media_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await self._relay(send)
            self._write(self._reply.closed(self._choices))
        except ApiError as error:
            self._write(self._reply.failed(error))
        except Exception:
            self._log.exception("an HTTP stream crashed")
            self._write(self._reply.failed(ApiError(500, "internal", "the gateway failed; see its log")))
        await send({"type": "http.response.body", "body": b"".join([*self._unsent, self._framing.last_line])})

    def _whole(self) -> Response:
        return json_response(self._reply.whole(self._choices))

    async def _relay(self, send: Send) -> None:
        while self._unfinished:
            body, self._unsent = b"".join(self._unsent) or self._framing.keep_alive, []
            await send({"type": "http.response.body", "body": body, "more_body": True})
            with trio.move_on_after(limits.HTTP_KEEP_ALIVE_SECONDS):
                while not self._unsent and self._unfinished:
                    await self._take_events()

    async def _take_events(self) -> None:
        """Waits for one, and takes along those that came with it."""
        mailbox = self._generation.mailbox
        for _ in range(_EVENTS_PER_WRITE):
            link, message = await mailbox.receive()
            choice = self._generation.choices[link]
            match message:
                case Token():
                    self._count_scores(message)
                    self._write(self._reply.grown(choice, *choice.add(message, streamed=self._stream)))
                case PromptScores(_, tokens):
                    for token in tokens:
                        self._count_scores(token)
                    self._write(self._reply.grown(choice, *choice.echo(tokens, streamed=self._stream)))
                case Accepted():
                    self._generation.accept(message)
                case Route():
                    self._comment(b"route", message)
                    if not self._routed:
                        self._routed = True
                        return  # so that what follows is part of the stream, however soon it came
                case Waiting():
                    self._comment(b"waiting", message)
                case Progress():
                    self._comment(b"progress", message)
                case Done():
                    choice.done = message
                    self._unfinished -= 1
                    self._write(self._reply.finished(choice))
                case Error():
                    raise ApiError.of(message.exception())
                case LinkLost(reason) if choice.done is None:
                    raise ApiError(503, "unreachable", reason)
            if not mailbox:
                return

    def _count_scores(self, token: Token) -> None:
        if token.logprob and not self._stream:
            self._kept_scores += 1 + len(token.top_logprobs)
            if self._kept_scores > limits.HTTP_LOGPROBS:
                excess = f"the reply has over {limits.HTTP_LOGPROBS:,} log-probabilities"
                raise invalid("stream", f"{excess}; stream it, or ask for fewer")

    def _write(self, events: Iterable[Json]) -> None:
        for event in events:
            if self._stream:
                self._unsent.append(self._framing.event(event))

    def _comment(self, name: bytes, event: Route | Waiting | Progress) -> None:
        if self._stream:
            self._unsent.append(self._framing.comment(name, event))
