"""What the page shows of the swarm. All viewers share one survey, and none runs while nobody looks."""

import math
from contextlib import suppress

import msgspec
import trio

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.doctor.health import Slowest, slowest_stage
from peerd.protocol.doctor.remedies import Remedy, command_for, is_plain, remedies
from peerd.protocol.doctor.status import PeerStatus, Status, status_of
from peerd.protocol.errors import InvalidRequest, SwarmError
from peerd.protocol.membership.models import seen_from
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import ModelInfo
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import (
    DHT_SERVICE,
    SESSION_SERVICE,
    GetStatus,
    ListSessions,
    SessionInfo,
    Sessions,
    StatusReport,
    View,
    Watch,
)

_PATIENCE_SECONDS = 0.3  # of a viewer, who then gets what was known before
_ENTRY_SECONDS = 0.5
_OUTDATED_SECONDS = 10.0
_PEERS_PER_SECOND = 32


class ShownSession(msgspec.Struct, frozen=True):
    entry: str
    session: SessionInfo
    cancel: str | None  # the command, for the entry's machine


class Findings(msgspec.Struct, frozen=True):
    """Of one model."""

    status: Status
    sessions: list[ShownSession] = []
    remedies: list[Remedy] = []
    slowest: Slowest | None = None


class Survey:
    def __init__(self, world: World, catalogue: Catalogue) -> None:
        self._world = world
        self._catalogue = catalogue
        self._findings: dict[str, Findings] = {}  # by the model's digest
        self._wanted = trio.Event()
        self._finished = trio.Event()
        self._rests_until = -math.inf

    async def read(self, digest: str) -> Findings:
        if trio.current_time() >= self._rests_until:
            self._wanted.set()
            with trio.move_on_after(_PATIENCE_SECONDS):
                await self._finished.wait()
        return self._findings.get(digest) or self._hearsay(digest)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        world = self._world
        task_status.started()
        while True:
            with trio.move_on_after(_OUTDATED_SECONDS):
                await self._wanted.wait()
            if not self._wanted.is_set():
                self._findings = {}
                await self._wanted.wait()
            live = (await ask(world.network, world.contact, DHT_SERVICE, Watch(), View)).live
            self._findings = await self._gather(live)
            rest = max(limits.SURVEY_SECONDS, len(live) / _PEERS_PER_SECOND)
            self._rests_until, self._wanted = trio.current_time() + rest, trio.Event()
            self._finished.set()
            self._finished = trio.Event()

    def _hearsay(self, digest: str) -> Findings:
        """A silent peer holds a survey up, but not the first viewer."""
        catalogue = self._catalogue
        model = catalogue.models[digest].world.model
        return Findings(status_of(model, self._world.network.peer, catalogue.live, [], catalogue.served))

    async def _gather(self, live: list[PeerRecord]) -> dict[str, Findings]:
        world, served = self._world, self._catalogue.served
        statuses: dict[str, Status] = {}

        async def fetch(digest: str) -> None:
            with suppress(InvalidRequest):  # its last peer has just left
                report = await ask(world.network, world.contact, DHT_SERVICE, GetStatus(digest), StatusReport)
                statuses[digest] = report.status

        async with trio.open_nursery() as nursery:
            for model in served:
                nursery.start_soon(fetch, model.manifest.digest)
        if not statuses:
            return {}
        sessions = await self._sessions(next(iter(statuses.values())), live)
        return {
            digest: Findings(status, sessions, list(remedies(status)), _slowest(model, status, live))
            for model in served
            if (status := statuses.get(digest := model.manifest.digest))
        }

    async def _sessions(self, status: Status, live: list[PeerRecord]) -> list[ShownSession]:
        world, contacts = self._world, {record.peer: record.contact for record in live}
        busy = [peer.id for peer in status.peers if peer.sessions and peer.id in contacts]
        entries = sorted(busy, key=lambda peer: peer != status.self)[: limits.SURVEYED_ENTRIES]
        listed: dict[str, list[SessionInfo]] = {entry: [] for entry in entries}

        async def fetch(entry: str) -> None:
            with suppress(SwarmError):  # the next status will say that it has gone
                reply = await ask(world.network, contacts[entry], SESSION_SERVICE, ListSessions(), Sessions)
                listed[entry] = reply.sessions

        with trio.move_on_after(_ENTRY_SECONDS):
            async with trio.open_nursery() as nursery:
                for entry in entries:
                    nursery.start_soon(fetch, entry)
        peers = {peer.id: peer for peer in status.peers}
        sessions = [
            ShownSession(entry, session, _cancelling(peers[entry], session))
            for entry in entries
            for session in listed[entry]
        ]
        return sessions[: limits.SURVEYED_SESSIONS]


def _cancelling(entry: PeerStatus, session: SessionInfo) -> str | None:
    return command_for(entry, "swarmctl", "cancel", session.id) if is_plain(session.id) else None


def _slowest(model: ModelInfo, status: Status, live: list[PeerRecord]) -> Slowest | None:
    return slowest_stage(seen_from(model, live), status.self, model.blocks) if status.ready else None
