"""Accepts HTTP connections and hands each to Hypercorn.

Hypercorn's own `serve` takes any number of connections, waits for ever on a client that stops reading,
and ends when one connection raises. So this uses its class for a single connection, which is not public.
"""

import ipaddress
import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp
from structlog.typing import FilteringBoundLogger

from peerd.daemon.open_files import advice_on_files, affordable
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address

_WRITE_BYTES = 2**16
_ACCEPT_RETRY_SECONDS = 0.1
# A burst waits for room. Once there has been none for this long, callers are turned away.
FULL_SECONDS = 2.0
_FULL_BODY = (
    b'{"error":{"message":"this peer has no room for another connection; try again shortly",'
    b'"type":"server_error","param":null,"code":"busy"}}'
)
_FULL_ANSWER = (
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(_FULL_BODY), _FULL_BODY)
)


class Place:
    """An address that has been looked up, and that nothing listens on yet."""

    def __init__(self, address: Address, family: socket.AddressFamily, target: Any) -> None:
        self._address = address
        self._family = family
        self._target = target
        self.is_loopback = ipaddress.ip_address(target[0]).is_loopback

    @classmethod
    async def find(cls, address: Address) -> "Place":
        try:
            found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        except (OSError, ValueError):
            raise SetupError(f"--http names {address.host}, which is not known; try 127.0.0.1.") from None
        family, *_, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        return cls(address, family, target)

    @contextmanager
    def listening(self) -> Iterator[trio.SocketListener]:
        try:
            both = self._target[0] == "::" and socket.has_dualstack_ipv6()
            bound = socket.create_server(
                self._target, family=self._family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
        except OSError as error:
            raise SetupError(
                f"cannot serve HTTP on {self._address}: {os.strerror(error.errno or 0)}. "
                "Give --http another address; port 0 picks a free one."
            ) from None
        with bound, trio.socket.from_stdlib_socket(bound) as listening:
            yield trio.SocketListener(listening)


class _Connection:
    """The stream that Hypercorn sees."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.socket = stream.socket
        self.send_eof = stream.send_eof
        self.context = WorkerContext(None)
        self._stream = stream

    async def receive_some(self, most: int) -> bytes:
        data = b""
        try:
            return (data := await self._stream.receive_some(most))
        finally:
            if not data:  # or Hypercorn would keep the socket until its idle time is up
                await self.context.terminated.set()

    async def send_all(self, data: bytes) -> None:
        for start in range(0, len(data), _WRITE_BYTES):
            with trio.move_on_after(limits.HTTP_STALL_SECONDS) as patience:
                await self._stream.send_all(data[start : start + _WRITE_BYTES])
            if patience.cancelled_caught:
                self.socket.close()
                raise trio.BrokenResourceError("the client stopped reading")

    async def aclose(self) -> None:
        self.socket.close()
        await self.context.terminated.set()


class Server:
    def __init__(self, listener: trio.SocketListener, app: ASGIApp, log: FilteringBoundLogger) -> None:
        self._listener = listener
        self._app = ASGIWrapper(cast(Any, app))
        self._log = log
        self._room = trio.Semaphore(affordable(limits.HTTP_CONNECTIONS))
        self._connections: set[_Connection] = set()
        self._config = Config()
        self._config.errorlog = logging.getLogger("peerd.http")
        self._config.include_server_header = False
        self._config.keep_alive_timeout = limits.HTTP_IDLE_SECONDS
        # A full queue would deadlock a refusal. `Intake` always reads, so it stays short.
        self._config.max_app_queue_size = cast(int, math.inf)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as nursery:
            task_status.started()
            try:
                while True:
                    await self._make_room()
                    connection = _Connection(await self._accept())
                    self._connections.add(connection)
                    nursery.start_soon(self._serve, connection, name="http connection")
            finally:
                for connection in self._connections:  # Hypercorn shields its writes
                    connection.socket.close()

    async def _make_room(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._shed)
            await self._room.acquire()
            nursery.cancel_scope.cancel()

    async def _shed(self) -> None:
        await trio.sleep(FULL_SECONDS)
        self._log.warning(
            "turning HTTP clients away", connections=len(self._connections), **advice_on_files()
        )
        while True:
            with (await self._accept()).socket as caller, suppress(OSError):
                await caller.send(_FULL_ANSWER)  # a new socket has room for it

    async def _accept(self) -> trio.SocketStream:
        while True:
            try:
                return await self._listener.accept()
            except OSError as error:  # out of file descriptors, most likely
                self._log.debug("could not accept an HTTP connection", reason=error.strerror)
                await trio.sleep(_ACCEPT_RETRY_SECONDS)

    async def _serve(self, connection: _Connection) -> None:
        try:
            await TCPServer(self._app, self._config, connection.context, {}, cast(Any, connection)).run()
        except Exception as error:
            self._log.debug("an HTTP connection failed", reason=type(error).__name__)
        finally:
            connection.socket.close()
            self._connections.remove(connection)
            self._room.release()
