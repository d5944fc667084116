"""The page at `/`, its files, and its data at `/swarm`."""

from functools import partial
from pathlib import Path

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from peerd.daemon.gateway.error_bodies import json_response
from peerd.daemon.gateway.models import Models
from peerd.daemon.gateway.survey import Survey

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def survey_route(survey: Survey, models: Models) -> Route:
    async def swarm(request: Request) -> Response:
        """A model that has left the swarm since the page chose it gives way to the default."""
        named = {model.name: model for model in models.listed}
        chosen = named.get(request.query_params.get("model", ""), next(iter(named.values())))
        findings = await survey.read(chosen.info.manifest.digest)
        shown = {"models": list(named), "model": chosen.name, "max_length": chosen.max_length}
        return json_response(msgspec.structs.asdict(findings) | shown, headers={"Cache-Control": "no-store"})

    return Route("/swarm", swarm)


def file_routes() -> list[Route]:
    return [_file_route(file) for file in _FOLDER.iterdir() if file.suffix in _MEDIA_TYPES]


def _file_route(file: Path) -> Route:
    """Read once, so that an upgrade on disk cannot mix two versions of the page."""
    path = "/" if file.name == "index.html" else f"/static/{file.name}"
    return Route(path, partial(_send, file.read_bytes(), _MEDIA_TYPES[file.suffix]))


async def _send(content: bytes, media_type: str, _: Request) -> Response:
    return Response(content, 200, _HEADERS, media_type)
