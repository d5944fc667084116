"""OpenAI's routes."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from peerd.daemon.gateway.error_bodies import json_response
from peerd.daemon.gateway.openai.chat_completions import ChatRequest
from peerd.daemon.gateway.openai.completions import CompletionRequest
from peerd.daemon.gateway.openai.embeddings import embeddings_route
from peerd.daemon.gateway.openai.errors import error_body
from peerd.daemon.gateway.openai.responses import ResponseRequest
from peerd.daemon.gateway.service import Dialect, Exchange, Generating, Service


def routes(service: Service) -> list[BaseRoute]:
    models = service.models

    def describe(name: str) -> dict[str, Any]:
        head = {"id": name, "object": "model", "created": models.created, "owned_by": "peerd"}
        return head | {"max_model_len": models.context}

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(describe, models.names))})

    async def show_model(request: Request) -> Response:
        return json_response(describe(models.resolve(request.path_params["name"])[0]))

    def generating(kind: type[ChatRequest | CompletionRequest | ResponseRequest]) -> Generating:
        def translate(body: bytes) -> Exchange:
            request = kind.read(body)
            model, selection = models.resolve(request.model)
            return Exchange(request.calls(selection, service.thinking), request.reply(model), request.stream)

        return Generating(service, translate, kind.naming_field)

    return [
        Route("/v1/models", list_models),
        Route("/v1/models/", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/v1/chat/completions", generating(ChatRequest), methods=["POST"]),
        embeddings_route(service),
        Route("/v1/completions", generating(CompletionRequest), methods=["POST"]),
        Route("/v1/responses", generating(ResponseRequest), methods=["POST"]),
    ]


DIALECT = Dialect("/", error_body, routes)
