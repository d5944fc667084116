"""What every dialect is built on. A dialect only translates: into calls, and from their events."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send

from peerd.actors.world import World
from peerd.daemon.gateway.answering import Answering, ReplyShape
from peerd.daemon.gateway.choices import Generations
from peerd.daemon.gateway.error_bodies import ApiError, ErrorBody
from peerd.daemon.gateway.models import Models
from peerd.protocol.errors import SwarmError
from peerd.protocol.membership.models import nearest
from peerd.protocol.requests.options import show
from peerd.protocol.wire.messages import Generate

if TYPE_CHECKING:
    from peerd.daemon.gateway.embeddings import Embeddings

Result = TypeVar("Result")

_SMALL_BODY_BYTES = 2**15


@dataclass(frozen=True)
class Service:
    world: World
    generations: Generations
    models: Models
    embeddings: "Embeddings | None" = None
    reader: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(1))

    async def read(self, request: Request, translate: Callable[[bytes], Result]) -> Result:
        """Large bodies are read off the loop, one at a time: parsed JSON is many times its text."""
        body = await request.body()
        try:
            if len(body) <= _SMALL_BODY_BYTES:
                return translate(body)
            return await trio.to_thread.run_sync(translate, body, limiter=self.reader)
        except SwarmError as error:
            raise ApiError.of(error) from None

    def embedder(self, asked: str | None) -> "Embeddings":
        if self.embeddings is None:
            advice = "start it with an encoder, like `--embedding sentence-transformers/all-MiniLM-L6-v2`"
            raise ApiError(404, "model_not_found", f"this peer makes no embeddings; {advice}", "model")
        if asked and not nearest(asked, [self.embeddings.name]):
            message = f"there is no embedding model {show(asked)}; this peer has {self.embeddings.name!r}"
            raise ApiError(404, "model_not_found", message, "model")
        return self.embeddings


class Dialect(NamedTuple):
    prefix: str  # of the paths whose errors it words
    error_body: ErrorBody
    routes: Callable[[Service], list[BaseRoute]]


class Exchange(NamedTuple):
    """A request in our own terms, and how to write its reply."""

    calls: list[Generate]
    reply: ReplyShape
    stream: bool


class Generating:
    """An endpoint whose `translate` gives an exchange to see through, or a response that needs none."""

    def __init__(
        self,
        service: Service,
        translate: Callable[[bytes], Exchange | Response],
        naming_field: Callable[[ApiError], ApiError] = lambda error: error,
    ) -> None:
        self._service, self._translate, self._naming_field = service, translate, naming_field

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            exchange = await service.read(Request(scope, receive), self._translate)
        except ApiError as error:
            raise self._naming_field(error) from None
        if isinstance(exchange, Response):
            return await exchange(scope, receive, send)
        with service.generations.start(exchange.calls) as generation:
            answering = Answering(generation, exchange.reply, service.world.log, exchange.stream)
            try:
                await answering(scope, receive, send)
            except ApiError as error:  # sent inside the block, so that a stopping peer waits for it
                await self._naming_field(error).response(scope)(scope, receive, send)
