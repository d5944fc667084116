"""The peer's side of the admin socket."""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import trio

from peerd.actors.world import World
from peerd.daemon.admin import SOCKET_NAME, AdminReply, AdminRequest, socket_path
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, SetupError, SwarmError, Unreachable
from peerd.protocol.events import Error
from peerd.protocol.frames import DECODE_ERRORS
from peerd.protocol.links import ask
from peerd.protocol.messages import (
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
_CONVERSATION_SECONDS = 20


@dataclass(frozen=True)
class AdminServer:
    world: World
    folder: Path
    invite: str
    serving: trio.Event
    stop: Callable[[], None]

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        file = self.folder / SOCKET_NAME
        with trio.socket.socket(socket.AF_UNIX) as listener:
            try:
                file.unlink(missing_ok=True)  # a killed peer's: the lock is ours
                with socket_path(self.folder) as path:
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
        with (
            trio.move_on_after(_CONVERSATION_SECONDS) as scope,
            contextlib.suppress(trio.BrokenResourceError),
        ):
            data = b""
            while len(data) <= _REQUEST_BYTES and (more := await stream.receive_some()):
                data += more
            try:
                result = await self._obey(msgspec.json.decode(data, type=AdminRequest))
                reply = AdminReply(msgspec.Raw(msgspec.json.encode(result)))
            except DECODE_ERRORS as error:
                reply = AdminReply(
                    error=Error.of(InvalidRequest(f"this peer cannot read the command: {error}"))
                )
            except SwarmError as error:
                reply = AdminReply(error=Error.of(error))
            # A `stop` is cancelling this very task, and still deserves its answer.
            scope.shield, scope.relative_deadline = True, limits.FLUSH_SECONDS
            await stream.send_all(msgspec.json.encode(reply))

    async def _obey(self, request: AdminRequest) -> object:
        network, own = self.world.network, self.world.contact
        match request.command:
            case "invite" if not self.serving.is_set():  # until then, a failed start would void it
                raise Unreachable("the peer is still loading; try again once it has printed `ready`")
            case "invite":
                return self.invite
            case "status":
                return (await ask(network, own, DHT_SERVICE, GetStatus(), StatusReport)).status
            case "sessions":
                return (await ask(network, own, SESSION_SERVICE, ListSessions(), Sessions)).sessions
            case "cancel":
                await ask(network, own, SESSION_SERVICE, CancelSession(request.argument), Confirmed)
                return request.argument
            case "stop":
                self.stop()
                return own.peer
