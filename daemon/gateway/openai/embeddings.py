"""`POST /v1/embeddings`."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from peerd.daemon.gateway.embeddings import Embedded
from peerd.daemon.gateway.error_bodies import invalid, json_response
from peerd.daemon.gateway.reading import convert, known_fields, read_json
from peerd.daemon.gateway.service import Service

_HARMLESS = frozenset({"keep_alive", "metadata", "request_id", "user"})
_SMALL_REPLY_VALUES = 2**13


class EmbeddingRequest(msgspec.Struct):
    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def inputs(self) -> Sequence[str] | Sequence[list[int]]:
        if isinstance(self.input, str):
            return [self.input]
        if not self.input:
            raise invalid("input", "input is empty; give a string, or an array of strings")
        if isinstance(self.input[0], int):
            return [convert(self.input, list[int], "input")]
        kind = list[list[int]] if isinstance(self.input[0], list) else list[str]
        several: Sequence[str] | Sequence[list[int]] = convert(self.input, kind, "input")
        return several

    def reply(self, model: str, embedded: Embedded) -> Response:
        def item(index: int) -> msgspec.Raw:  # one at a time, since encoding holds the GIL
            vector = embedded.vectors[index].astype("<f4")
            written = (
                vector.tolist() if self.encoding_format == "float" else base64.b64encode(vector.data).decode()
            )
            return msgspec.Raw(
                msgspec.json.encode({"object": "embedding", "index": index, "embedding": written})
            )

        data = [item(index) for index in range(len(embedded.vectors))]
        usage = {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}
        return json_response({"object": "list", "data": data, "model": model, "usage": usage})


def _read(body: bytes) -> tuple[EmbeddingRequest, Sequence[str] | Sequence[list[int]]]:
    request = convert(known_fields(read_json(body), EmbeddingRequest, _HARMLESS, {}), EmbeddingRequest)
    return request, request.inputs()


def embeddings_route(service: Service) -> Route:
    async def embed(http: Request) -> Response:
        request, inputs = await service.read(http, _read)
        embedder = service.embedder(request.model)
        embedded = await embedder.embed(inputs, truncate=False, dimensions=request.dimensions)
        if embedded.vectors.size <= _SMALL_REPLY_VALUES:
            return request.reply(embedder.name, embedded)
        return await trio.to_thread.run_sync(request.reply, embedder.name, embedded, limiter=service.reader)

    return Route("/v1/embeddings", embed, methods=["POST"])
