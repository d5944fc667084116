"""The gateway's life. It listens from the peer's start, and takes requests while the session actor does."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send
from structlog.typing import FilteringBoundLogger

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import Offload, World
from peerd.daemon.gateway.access import Access
from peerd.daemon.gateway.anthropic import api as anthropic
from peerd.daemon.gateway.choices import Generations
from peerd.daemon.gateway.embeddings import Embeddings
from peerd.daemon.gateway.error_bodies import ERROR_BODY, ApiError, json_response
from peerd.daemon.gateway.intake import Checked, Intake
from peerd.daemon.gateway.markdown import markdown_route
from peerd.daemon.gateway.metrics import Metrics
from peerd.daemon.gateway.models import ChatTraits, Models
from peerd.daemon.gateway.ollama import api as ollama
from peerd.daemon.gateway.openai import api as openai
from peerd.daemon.gateway.operations import operations_routes
from peerd.daemon.gateway.page import file_routes, survey_route
from peerd.daemon.gateway.server import Place, Server
from peerd.daemon.gateway.service import Service
from peerd.daemon.gateway.survey import Survey
from peerd.daemon.settings.peer_settings import Settings
from peerd.daemon.startup import Startup
from peerd.protocol import limits
from peerd.protocol.engine import Text
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import running
from peerd.protocol.membership.contact import Address
from peerd.protocol.requests.options import show

if TYPE_CHECKING:
    from peerd.engine.embedding.encoder import Encoder

_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# The first whose prefix fits a path words its errors.
_DIALECTS = (anthropic.DIALECT, ollama.DIALECT, openai.DIALECT)


class Gateway:
    def __init__(self, url: str, aliases: Sequence[str] = (), startup: Startup | None = None) -> None:
        self.url, self._aliases = url, aliases
        self.metrics = Metrics()
        self._files = file_routes()
        self._embeddings: Embeddings | None = None
        self._chat_traits: dict[str, ChatTraits] = {}
        self._answering: set[trio.Event] = set()
        self._app = _unavailable("this peer is still loading; try again shortly", self._files, startup)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answered = trio.Event()
        if scope["method"] == "POST":
            self._answering.add(answered)
        try:
            await self._app(scope, receive, send)
        finally:
            self._answering.discard(answered)
            answered.set()

    async def finish(self, deadline: float) -> bool:
        """False if some of the requests that are running now were not answered by the deadline."""
        waited = list(self._answering)
        with trio.move_on_at(deadline):
            for answered in waited:
                await answered.wait()
        return self._answering.isdisjoint(waited)

    def embed_with(self, name: str, encoder: "Encoder", thread: Offload, draining: trio.Event) -> None:
        self._embeddings = Embeddings(name, encoder, thread, draining)

    async def prepare_for(self, digest: str, text: Text) -> None:
        """Before that model enters the catalogue."""
        self._chat_traits[digest] = await trio.to_thread.run_sync(ChatTraits.of, text)

    @asynccontextmanager
    async def serving(self, world: World, catalogue: Catalogue, draining: trio.Event) -> AsyncIterator[None]:
        generations = Generations(world, catalogue, draining)
        models = Models(catalogue, self._chat_traits, self._aliases)
        service = Service(world, generations, models, self._embeddings)
        survey = Survey(world, catalogue)
        routes = [
            *(route for dialect in _DIALECTS for route in dialect.routes(service)),
            *self._files,
            survey_route(survey, models),
            markdown_route(),
            *operations_routes(world, catalogue, self.metrics),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _explain)
        self._app = Starlette(routes=routes, exception_handlers=handlers)
        async with running(survey.run):
            try:
                yield
            finally:
                self._app = _unavailable("this peer is stopping", self._files)
                await generations.stop()
                if self._embeddings:
                    await self._embeddings.stop()
                    with trio.CancelScope(shield=True):
                        await self.finish(trio.current_time() + limits.FLUSH_SECONDS)


@asynccontextmanager
async def open_gateway(
    settings: Settings, log: FilteringBoundLogger, startup: Startup | None = None
) -> AsyncIterator[Gateway]:
    assert settings.http is not None
    place = await Place.find(settings.http)
    if not place.is_loopback and settings.api_key is None:
        raise SetupError(
            f"--http {settings.http} is open to other machines, so it needs a key. Set PEERD_API_KEY or "
            f"--api-key, or serve only this machine with `--http 127.0.0.1:{settings.http.port}`."
        )
    access = Access(settings.api_key, [*settings.http_allow, settings.http.host], loopback=place.is_loopback)
    with place.listening() as listener:
        host, port = listener.socket.getsockname()[:2]
        gateway = Gateway(f"http://{Address(_REACHED_AT.get(host, host), port)}", settings.alias, startup)
        async with running(Server(listener, _guarded(gateway, access), log).run):
            log.info("serving HTTP", url=gateway.url)
            yield gateway


def _guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """A browser's preflight carries no key, so it is answered between the two checks."""
    shared = CORSMiddleware(
        Checked(Intake(app), access.check_key),
        allow_origins=access.origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["retry-after"],
    )
    return wording_errors(Checked(shared, access.check_site))


def wording_errors(app: ASGIApp) -> ASGIApp:
    async def in_its_dialect(scope: Scope, receive: Receive, send: Send) -> None:
        dialect = next((each for each in _DIALECTS if scope["path"].startswith(each.prefix)), openai.DIALECT)
        scope[ERROR_BODY] = dialect.error_body
        await app(scope, receive, send)

    return in_its_dialect


def _unavailable(reason: str, files: list[Route], startup: Startup | None = None) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = ApiError(503, "unreachable", reason)
        if scope["path"] == "/health":
            response = json_response({"status": "ok"})
        elif scope["path"] == "/swarm" and startup:
            response = refusal.response(scope, starting=startup.stage._asdict())
        else:
            response = refusal.response(scope)
        await response(scope, receive, send)

    return Router(files, redirect_slashes=False, default=answer)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response(request.scope)
    if not isinstance(error, HTTPException):
        return ApiError(500, "internal", "the gateway failed on this request; see its log").response(
            request.scope
        )
    message = (
        f"{request.method} {show(request.scope['path'])}: {error.detail}. The API has GET /v1/models and "
        "/api/tags, and POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings, "
        "/v1/messages, /api/chat, /api/generate and /api/embed"
    )
    response = ApiError(error.status_code, "unknown_url", message).response(request.scope)
    response.headers.update(error.headers or {})
    return response
