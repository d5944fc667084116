"""The peer's side of the admin socket."""

import contextlib
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import trio

from peerd.actors.dht.key_sharing import KeySharing
from peerd.actors.world import World
from peerd.daemon.admin.approving import approve_machine
from peerd.daemon.admin.choosing import serve_model
from peerd.daemon.admin.commands import (
    BEAT_SECONDS,
    SOCKET_NAME,
    WITH_NAME,
    AdminReply,
    AdminRequest,
    Handover,
    Stopped,
    socket_path,
)
from peerd.daemon.admin.upkeep import Upkeep
from peerd.daemon.state.folder import StateFolder
from peerd.network.lan.board import Board
from peerd.protocol import limits
from peerd.protocol.errors import DECODE_ERRORS, InvalidRequest, SetupError, SwarmError
from peerd.protocol.membership.invite import Invite, issue_invite
from peerd.protocol.membership.naming import find_session, label_of
from peerd.protocol.requests.events import Error
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import (
    DHT_SERVICE,
    SESSION_SERVICE,
    CancelSession,
    Confirmed,
    GetStatus,
    ListSessions,
    Sessions,
    StatusReport,
)

_REQUEST_BYTES = 4096
_REQUEST_SECONDS = 20


@dataclass(frozen=True)
class AdminServer:
    world: World
    folder: StateFolder
    keys: KeySharing
    upkeep: Upkeep
    board: Board | None

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        file = self.folder.path / SOCKET_NAME
        with trio.socket.socket(socket.AF_UNIX) as listener:
            try:
                file.unlink(missing_ok=True)  # a killed peer's: the lock is ours
                with socket_path(self.folder.path) as path:
                    await listener.bind(path)
                file.chmod(0o600)
            except OSError as error:
                raise SetupError(
                    f"cannot make the socket {file}: {error}. Give another --state-dir."
                ) from None
            listener.listen()
            task_status.started()
            try:
                await trio.serve_listeners(self._converse, [trio.SocketListener(listener)])
            finally:
                file.unlink(missing_ok=True)

    async def _converse(self, stream: trio.SocketStream) -> None:
        data = b""
        with trio.move_on_after(_REQUEST_SECONDS), contextlib.suppress(trio.BrokenResourceError):
            while len(data) <= _REQUEST_BYTES and (more := await stream.receive_some()):
                data += more
        lines, unsent = trio.open_memory_channel[AdminReply](math.inf)
        async with trio.open_nursery() as nursery:
            # A `stop` cancels this very task, and still deserves its answer.
            writing = trio.CancelScope(shield=True)
            nursery.start_soon(_write, stream, unsent, writing)
            try:
                lines.send_nowait(await self._answer(data, lambda note: lines.send_nowait(AdminReply(note))))
            finally:
                lines.close()
                writing.relative_deadline = limits.FLUSH_SECONDS

    async def _answer(self, data: bytes, tell: Callable[[str], None]) -> AdminReply:
        try:
            request = msgspec.json.decode(data, type=AdminRequest)
        except DECODE_ERRORS as error:
            return AdminReply(error=Error.of(InvalidRequest(f"this peer cannot read the command: {error}")))
        try:
            return AdminReply(result=msgspec.Raw(msgspec.json.encode(await self._obey(request, tell))))
        except SwarmError as error:
            return AdminReply(error=Error.of(error))

    async def _obey(self, request: AdminRequest, tell: Callable[[str], None]) -> object:
        network, own, upkeep = self.world.network, self.world.contact, self.upkeep
        match request.command:
            case "invite":
                serving = upkeep.require_serving()  # until then, a failed start would void it
                return issue_invite(network.keyring.key, own, serving.library.catalogue.live).encode()
            case "approve":
                upkeep.require_serving()
                return await approve_machine(
                    self.world, self.board, request.argument, Invite(network.keyring.key, own)
                )
            case "status":
                return (
                    await ask(network, own, DHT_SERVICE, GetStatus(request.argument or None), StatusReport)
                ).status
            case "sessions":
                return (await ask(network, own, SESSION_SERVICE, ListSessions(), Sessions)).sessions
            case "cancel":
                running = (await ask(network, own, SESSION_SERVICE, ListSessions(), Sessions)).sessions
                label = label_of(own.peer, self.world.name)
                session = find_session(request.argument, (each.id for each in running), label)
                await ask(network, own, SESSION_SERVICE, CancelSession(session), Confirmed)
                return session
            case "drain":
                return Handover(own.peer, await upkeep.drain(tell), self.world.name)
            case "pause":
                return Handover(own.peer, await upkeep.pause(tell), self.world.name)
            case "resume":
                return await upkeep.resume(tell)
            case "serve":
                return await serve_model(upkeep.require_serving().library, request.argument, tell)
            case "remove":
                upkeep.require_serving()  # until then, it may not have met every member
                swarm = self.folder.state.swarm
                return await self.keys.remove(request.argument, swarm.names if swarm else {})
            case "stop":
                upkeep.stop()
                return Stopped(own.peer, self.world.name) if request.argument == WITH_NAME else own.peer


async def _write(
    stream: trio.SocketStream, lines: trio.MemoryReceiveChannel[AdminReply], scope: trio.CancelScope
) -> None:
    """Sends an empty note when there is no other, so that a long command is told from a frozen peer."""
    with scope, contextlib.suppress(trio.BrokenResourceError, trio.EndOfChannel):
        while True:
            line = AdminReply("")
            with trio.move_on_after(BEAT_SECONDS):
                line = await lines.receive()
            await stream.send_all(msgspec.json.encode(line) + b"\n")
