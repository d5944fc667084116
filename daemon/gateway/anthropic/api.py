"""Anthropic's routes."""

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from peerd.daemon.gateway.anthropic.errors import error_body
from peerd.daemon.gateway.anthropic.reply import MessageReply
from peerd.daemon.gateway.anthropic.request import MessagesRequest
from peerd.daemon.gateway.error_bodies import ApiError, json_response
from peerd.daemon.gateway.service import Dialect, Exchange, Generating, Service
from peerd.protocol.engine import Text
from peerd.protocol.errors import SwarmError
from peerd.protocol.wire.messages import Generate

# Tokenizing takes over a hundred times a text's size. Each cut of a longer text may add a token.
_COUNTED_CHARACTERS = 2**18


def routes(service: Service) -> list[BaseRoute]:
    def translate(body: bytes) -> Exchange:
        request = MessagesRequest.read(body)
        model = service.models.resolve(request.model)
        request.check_ends_in_question()
        reply = MessageReply(model.name, request.max_tokens, shows_reasoning=request.thinks)
        return Exchange(request.calls(model.selection, model.thinking), reply, request.stream)

    def call_of(body: bytes) -> tuple[Generate, Text]:
        request = MessagesRequest.read(body)
        model = service.models.resolve(request.model)
        return request.calls(model.selection, model.thinking)[0], model.text

    def count(call: Generate, text: Text) -> int:
        prompt, total = text.render_chat(call.messages or (), call.options)[0], 0
        for start in range(0, len(prompt), _COUNTED_CHARACTERS):
            trio.from_thread.check_cancelled()
            total += len(text.encode(prompt[start : start + _COUNTED_CHARACTERS], first=False))
        return total

    async def count_tokens(request: Request) -> Response:
        call, text = await service.read(request, call_of)
        try:
            tokens = await trio.to_thread.run_sync(count, call, text, limiter=service.reader)
        except SwarmError as error:
            raise ApiError.of(error) from None
        return json_response({"input_tokens": tokens})

    return [
        Route("/v1/messages", Generating(service, translate), methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]


DIALECT = Dialect("/v1/messages", error_body, routes)
