"""`/health`, `/ready` and `/metrics`. They ask only this peer's actors, so no other peer can delay them."""

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.daemon.gateway.metrics import Metrics
from peerd.protocol.doctor.health import taking_sessions
from peerd.protocol.errors import Unreachable
from peerd.protocol.membership.models import seen_from
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import missing_blocks
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import (
    DHT_SERVICE,
    SESSION_SERVICE,
    GetRecord,
    ListSessions,
    SessionInfo,
    Sessions,
    View,
    Watch,
)


def operations_routes(world: World, catalogue: Catalogue, metrics: Metrics) -> list[Route]:
    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(_: Request) -> Response:
        if reason := _why_not_ready(await _own_record(world), _missing(catalogue, await _live(world))):
            return JSONResponse({"ready": False, "reason": reason}, 503)
        return JSONResponse({"ready": True})

    async def scrape(request: Request) -> Response:
        live = await _live(world)
        metrics.see_swarm(live, _missing(catalogue, live))
        metrics.see_peer(await _own_record(world), await _sessions(world))
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    return [Route("/health", health), Route("/ready", ready), Route("/metrics", scrape)]


def _why_not_ready(own: PeerRecord, missing: list[Blocks]) -> str | None:
    if own.intent.stopping:
        return "this peer is draining"
    if missing:
        return f"no peer serves blocks {', '.join(map(str, missing))}"
    return None


def _missing(catalogue: Catalogue, live: list[PeerRecord]) -> list[Blocks]:
    """Of the default model."""
    model = catalogue.served[0]
    holders = taking_sessions(seen_from(model, live))
    return missing_blocks((holder.span.blocks for holder in holders), model.blocks)


async def _live(world: World) -> list[PeerRecord]:
    return (await ask(world.network, world.contact, DHT_SERVICE, Watch(), View)).live


async def _own_record(world: World) -> PeerRecord:
    return (await ask(world.network, world.contact, DHT_SERVICE, GetRecord(), View)).live[0]


async def _sessions(world: World) -> list[SessionInfo]:
    try:
        return (await ask(world.network, world.contact, SESSION_SERVICE, ListSessions(), Sessions)).sessions
    except Unreachable:  # it is stopping, or has no room for another link
        return []
