"""What the page shows of the swarm. All viewers share one survey, and none runs while nobody looks."""

import math
from contextlib import suppress

import msgspec
import trio

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.doctor.status import Status, status_of
from peerd.protocol.errors import SwarmError
from peerd.protocol.membership.contact import Contact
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


class Findings(msgspec.Struct, frozen=True):
    status: Status
    sessions: list[ShownSession]


class Survey:
    def __init__(self, world: World, catalogue: Catalogue) -> None:
        self._world = world
        self._catalogue = catalogue
        self._encoded = b""
        self._wanted = trio.Event()
        self._finished = trio.Event()
        self._rests_until = -math.inf

    async def read(self) -> bytes:
        """`Findings` as JSON."""
        if trio.current_time() >= self._rests_until:
            self._wanted.set()
            with trio.move_on_after(_PATIENCE_SECONDS if self._encoded else math.inf):
                await self._finished.wait()
        return self._encoded

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        world = self._world
        task_status.started()
        while True:
            with trio.move_on_after(_OUTDATED_SECONDS):
                await self._wanted.wait()
            if not self._wanted.is_set():
                self._encoded = b""
                await self._wanted.wait()
            live = (await ask(world.network, world.contact, DHT_SERVICE, Watch(), View)).live
            async with trio.open_nursery() as nursery:
                if not self._encoded:
                    served = self._catalogue.served
                    nursery.start_soon(
                        self._stand_in, status_of(served[0], world.network.peer, live, [], served)
                    )
                findings = await self._gather({record.peer: record.contact for record in live})
                nursery.cancel_scope.cancel()
            rest = max(limits.SURVEY_SECONDS, len(live) / _PEERS_PER_SECOND)
            self._rests_until, self._wanted = trio.current_time() + rest, trio.Event()
            self._publish(findings)

    async def _stand_in(self, hearsay: Status) -> None:
        """A silent peer holds a survey up, but not the first viewer."""
        await trio.sleep(_PATIENCE_SECONDS)
        self._publish(Findings(hearsay, []))

    def _publish(self, findings: Findings) -> None:
        self._encoded = msgspec.json.encode(findings)
        self._finished.set()
        self._finished = trio.Event()

    async def _gather(self, contacts: dict[str, Contact]) -> Findings:
        world = self._world
        status = (await ask(world.network, world.contact, DHT_SERVICE, GetStatus(), StatusReport)).status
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
        sessions = [ShownSession(entry, session) for entry in entries for session in listed[entry]]
        return Findings(status, sessions[: limits.SURVEYED_SESSIONS])
