"""OpenAI's routes."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from peerd.daemon.gateway.error_bodies import json_response, unsupported
from peerd.daemon.gateway.models import Model
from peerd.daemon.gateway.openai.chat_completions import ChatRequest
from peerd.daemon.gateway.openai.completions import CompletionRequest
from peerd.daemon.gateway.openai.embeddings import embeddings_route
from peerd.daemon.gateway.openai.errors import error_body
from peerd.daemon.gateway.openai.response_store import ResponseStore
from peerd.daemon.gateway.openai.responses import ResponseRequest
from peerd.daemon.gateway.service import Dialect, Exchange, Generating, Service


def routes(service: Service) -> list[BaseRoute]:
    models, store = service.models, ResponseStore()

    def describe(model: Model) -> dict[str, Any]:
        head = {"id": model.name, "object": "model", "created": models.created, "owned_by": "peerd"}
        return head | {"max_model_len": model.context}

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(describe, models.listed))})

    async def show_model(request: Request) -> Response:
        return json_response(describe(models.resolve(request.path_params["name"])))

    def generating(kind: type[ChatRequest | CompletionRequest]) -> Generating:
        def translate(body: bytes) -> Exchange:
            request = kind.read(body)
            model = models.resolve(request.model)
            calls = request.calls(model.selection, model.thinking)
            return Exchange(calls, request.reply(model.name), request.stream)

        return Generating(service, translate, kind.naming_field)

    def respond(body: bytes) -> Exchange:
        request = ResponseRequest.read(body)
        model = models.resolve(request.model)
        return request.exchange(model.name, model.selection, model.thinking, store)

    async def stored_response(request: Request) -> Response:
        name = request.path_params["name"]
        if request.method == "DELETE":
            store.delete(name)
            return json_response({"id": name, "object": "response", "deleted": True})
        if request.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response can only be fetched whole")
        return Response(store.body(name), media_type="application/json")

    return [
        Route("/v1/models", list_models),
        Route("/v1/models/", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/v1/chat/completions", generating(ChatRequest), methods=["POST"]),
        embeddings_route(service),
        Route("/v1/completions", generating(CompletionRequest), methods=["POST"]),
        Route("/v1/responses", Generating(service, respond, ResponseRequest.naming_field), methods=["POST"]),
        Route("/v1/responses/{name}", stored_response, methods=["GET", "DELETE"]),
    ]


DIALECT = Dialect("/", error_body, routes)
