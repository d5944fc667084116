"""The routes under `/v1`."""

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from peerd.actors.world import World
from peerd.daemon.gateway.answering import Answering, ReplyShape
from peerd.daemon.gateway.choices import Generations
from peerd.daemon.gateway.error_bodies import ApiError, json_response
from peerd.daemon.gateway.models import Live, Models
from peerd.daemon.gateway.openai.chat_completions import ChatRequest
from peerd.daemon.gateway.openai.completions import CompletionRequest
from peerd.daemon.gateway.openai.responses import ResponseRequest
from peerd.protocol.errors import SwarmError
from peerd.protocol.requests.chat import Thinking
from peerd.protocol.wire.messages import Generate

_SMALL_BODY_BYTES = 2**15


def api_routes(world: World, generations: Generations, live: Live, thinking: Thinking) -> list[BaseRoute]:
    models = Models(world.model, live)
    reader = trio.CapacityLimiter(1)  # parsed JSON is many times the size of its text

    async def list_models(_: Request) -> Response:
        return json_response(models.listing())

    async def show_model(request: Request) -> Response:
        return json_response(models.describe(request.path_params["name"]))

    class Endpoint:
        def __init__(self, kind: type[ChatRequest | CompletionRequest | ResponseRequest]) -> None:
            self._kind = kind

        async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
            body = await Request(scope, receive).body()
            if len(body) <= _SMALL_BODY_BYTES:
                calls, reply, stream = self._read(body)
            else:
                calls, reply, stream = await trio.to_thread.run_sync(self._read, body, limiter=reader)
            with generations.start(calls) as generation:
                try:
                    await Answering(generation, reply, world.log, stream)(scope, receive, send)
                except ApiError as error:  # sent inside the block, so that a stopping peer waits for it
                    await self._kind.naming_field(error).response()(scope, receive, send)

        def _read(self, body: bytes) -> tuple[list[Generate], ReplyShape, bool]:
            request = self._kind.read(body)
            model, selection = models.resolve(request.model)
            try:
                return request.calls(selection, thinking), request.reply(model), request.stream
            except SwarmError as error:
                raise self._kind.naming_field(ApiError.of(error)) from None

    return [
        Route("/v1/models", list_models),
        Route("/v1/models/", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/v1/chat/completions", Endpoint(ChatRequest), methods=["POST"]),
        Route("/v1/completions", Endpoint(CompletionRequest), methods=["POST"]),
        Route("/v1/responses", Endpoint(ResponseRequest), methods=["POST"]),
    ]
