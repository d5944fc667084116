"""Ollama's routes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from peerd.daemon.gateway.answering import Json
from peerd.daemon.gateway.error_bodies import ApiError, json_response
from peerd.daemon.gateway.ollama import catalogue
from peerd.daemon.gateway.ollama.replies import Reply, error_body
from peerd.daemon.gateway.ollama.requests import ChatRequest, GenerateRequest
from peerd.daemon.gateway.reading import convert, known_fields, read_json
from peerd.daemon.gateway.service import Dialect, Exchange, Generating, Service
from peerd.protocol.version import RELEASE

Kind = TypeVar("Kind", bound=msgspec.Struct)

_VERSION = "0.12.11"  # of Ollama, whose API this is. Clients turn features on by it.
_HARMLESS = ("keep_alive", "options", "verbose", "stream", "insecure")  # to an embedding or a description


class _Named(msgspec.Struct):
    model: str | None = None
    name: str | None = None  # as older clients have it


class _Embed(msgspec.Struct):
    model: str | None = None
    input: str | list[str] = []
    truncate: bool = True
    dimensions: int | None = None


class _OlderEmbed(msgspec.Struct):
    model: str | None = None
    prompt: str = ""


def _read(kind: type[Kind], body: bytes) -> Kind:
    fields: Kind = convert(known_fields(read_json(body), kind, _HARMLESS, {}), kind)
    return fields


def routes(service: Service) -> list[BaseRoute]:
    def translate(kind: type[ChatRequest | GenerateRequest], body: bytes) -> Exchange | Response:
        request = kind.read(body)
        model = service.models.resolve(request.model)
        calls, reply = request.calls(model), Reply(request, request.model or model.name)
        return Exchange(calls, reply, request.stream) if calls else json_response(reply.loaded())

    async def embed(request: Request) -> Response:
        asked, started = await service.read(request, partial(_read, _Embed)), time.monotonic_ns()
        embedder = service.embedder(asked.model)
        texts = [asked.input] if isinstance(asked.input, str) else asked.input
        reply: Json = {"model": asked.model or embedder.name, "embeddings": [], "load_duration": 0}
        if asked.input:
            vectors, tokens = await embedder.embed(
                texts, truncate=asked.truncate, dimensions=asked.dimensions
            )
            rows = await trio.to_thread.run_sync(_encoded_rows, vectors)
            reply |= {"embeddings": rows, "prompt_eval_count": tokens}
        return json_response(reply | {"total_duration": time.monotonic_ns() - started})

    async def embed_one(request: Request) -> Response:
        asked = await service.read(request, partial(_read, _OlderEmbed))
        embedder = service.embedder(asked.model)
        if not asked.prompt:
            return json_response({"embedding": []})
        vectors, _ = await embedder.embed([asked.prompt], truncate=True, dimensions=None)
        return json_response({"embedding": vectors[0].tolist()})

    async def show(request: Request) -> Response:
        asked = await service.read(request, partial(_read, _Named))
        return json_response(catalogue.show(service, asked.model or asked.name))

    async def pull(request: Request) -> Response:
        """Programs pull their model before they use it, to be sure that it is there."""
        await show(request)
        return json_response({"status": "success"})

    async def manage(_: Request) -> Response:
        message = (
            "peerd's models cannot be changed through this API; use `swarmctl serve` on a peer's machine"
        )
        raise ApiError(501, "unsupported_parameter", message)

    def answering(content: Callable[[], Json]) -> Callable[[Request], Any]:
        async def answer(_: Request) -> Response:
            return json_response(content())

        return answer

    return [
        Route("/api/chat", Generating(service, partial(translate, ChatRequest)), methods=["POST"]),
        Route("/api/generate", Generating(service, partial(translate, GenerateRequest)), methods=["POST"]),
        Route("/api/embed", embed, methods=["POST"]),
        Route("/api/embeddings", embed_one, methods=["POST"]),
        Route("/api/show", show, methods=["POST"]),
        Route("/api/pull", pull, methods=["POST"]),
        Route("/api/tags", answering(lambda: {"models": catalogue.tags(service)})),
        Route("/api/ps", answering(lambda: {"models": catalogue.running(service)})),
        Route("/api/version", answering(lambda: {"version": _VERSION, "peerd": RELEASE})),
        *(
            Route(f"/api/{name}", manage, methods=["POST", "DELETE"])
            for name in ("copy", "create", "delete", "push")
        ),
    ]


def _encoded_rows(vectors: Any) -> list[msgspec.Raw]:
    """One by one, since encoding all in one call would hold the GIL throughout."""
    return [msgspec.Raw(msgspec.json.encode(row.tolist())) for row in vectors]


DIALECT = Dialect("/api/", error_body, routes)
