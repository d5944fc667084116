"""The `Network`: links to any peer, this one included, over one connection for each."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import trio

from peerd.network.connection import Connection
from peerd.network.multiplex import LinkTable, MultiplexedLink
from peerd.network.transport import Nearby, OtherKey, Pipe, PipeBroken, Transport
from peerd.protocol import limits
from peerd.protocol.doctor.examination import Refusal
from peerd.protocol.errors import Unreachable
from peerd.protocol.lifetime import running
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.flow import Lane
from peerd.protocol.wire.frames import Frame
from peerd.protocol.wire.links import Link, Mailbox

_KEYS_TRIED = 8


class _InProcess:
    """Between two actors of one peer, nothing ever waits."""

    def __init__(self, receiver: Callable[[], LinkTable]) -> None:
        self._receiver = receiver

    def queue(self, frame: Frame, lane: Lane) -> None:
        self._receiver().handle(frame)

    def discard(self, link: int) -> None:
        pass

    def room(self, lane: Lane) -> int:
        return sys.maxsize

    def on_room(self, lane: Lane, wake: Callable[[], object]) -> None:
        wake()


class Switchboard:
    def __init__(self, transport: Transport, nursery: trio.Nursery, nearby: Nearby | None = None) -> None:
        self.peer = transport.peer
        self.keyring = transport.keyring
        self._transport = transport
        self._nursery = nursery
        self._nearby = nearby
        self._services: dict[str, Callable[[Link], Mailbox | None]] = {}
        # A pair has two when both dialled at once, or one came back. The newest carries new links.
        self._connections: dict[str, list[Connection]] = {}
        self._near: LinkTable = LinkTable(
            self.peer, _InProcess(lambda: self._far), self._accept, dialled=True
        )
        self._far: LinkTable = LinkTable(
            self.peer, _InProcess(lambda: self._near), self._accept, dialled=False
        )

    @property
    def contact(self) -> Contact:
        return Contact(self.peer, self._transport.addresses)

    @property
    def refusals(self) -> Sequence[Refusal]:
        return self._transport.refusals

    @property
    def sighted(self) -> Sequence[Contact]:
        return self._nearby.sighted if self._nearby else ()

    async def probe(self, contact: Contact) -> float:
        started = trio.current_time()
        try:
            (await self._dial(contact)).close()
        except PipeBroken as error:
            raise Unreachable(str(error)) from None
        return trio.current_time() - started

    def open(self, contact: Contact, service: str, mailbox: Mailbox) -> Link:
        if contact.peer == self.peer:
            return self._near.open(service, mailbox)
        working = [each for each in self._connections.get(contact.peer, ()) if each.takes_links]
        if not working:
            contact = self._nearby.locate(contact) if self._nearby else contact
            working.append(self._start(contact.peer, partial(self._dial, contact), dialled=True))
        return working[-1].table.open(service, mailbox)

    @contextmanager
    def serve(self, service: str, accept: Callable[[Link], Mailbox | None]) -> Iterator[None]:
        self._services[service] = accept
        try:
            yield
        finally:
            del self._services[service]
            for link in self.links():
                if link.service == service:
                    link.close("the peer is stopping")

    def sign(self, data: bytes) -> bytes:
        return self._transport.sign(data)

    def verify(self, peer: str, data: bytes, signature: bytes) -> bool:
        return self._transport.verify(peer, data, signature)

    async def discover(self, topic: str) -> Sequence[Contact]:
        return await self._transport.discover(topic)

    def links(self) -> list[MultiplexedLink]:
        tables = [self._far, *(connection.table for connection in self._all_connections())]
        return [link for table in tables for link in table.links.values()]

    async def flush(self) -> None:
        for connection in self._all_connections():
            await connection.flush()

    def adopt(self, pipe: Pipe) -> None:
        if self.keyring.keys.objection(pipe.remote, pipe.key):
            tables = [connection.table for connection in self._all_connections()]
            if sum(bool(table.objection and not table.links) for table in tables) >= limits.OUTDATED_CALLERS:
                pipe.close()
                return
        self._start(pipe.remote, partial(_already, pipe), dialled=False)

    def follow_keys(self) -> None:
        for connection in self._all_connections():
            connection.follow_keys()

    async def _dial(self, contact: Contact) -> Pipe:
        """An heir may not have heard of the new key yet."""
        keys = self.keyring.keys
        if contact.peer in keys.removed:
            raise PipeBroken("it was removed from the swarm")
        *others, last = keys.known[: _KEYS_TRIED if contact.peer in keys.heirs else 1]
        for key in others:
            with suppress(OtherKey):
                return await self._transport.dial(contact, key)
        return await self._transport.dial(contact, last)

    def _all_connections(self) -> list[Connection]:
        return [connection for connections in self._connections.values() for connection in connections]

    def _accept(self, service: str, link: Link) -> Mailbox | None:
        accept = self._services.get(service)
        return None if accept is None else accept(link)

    def _start(self, remote: str, connect: Callable[[], Awaitable[Pipe]], *, dialled: bool) -> Connection:
        connection = Connection(remote, self._accept, self.keyring, dialled=dialled)
        self._connections.setdefault(remote, []).append(connection)

        async def run() -> None:
            await connection.run(connect)
            self._connections[remote].remove(connection)
            if not self._connections[remote]:
                del self._connections[remote]

        self._nursery.start_soon(run, name=f"connection {remote}")
        return connection


async def _already(pipe: Pipe) -> Pipe:
    return pipe


@asynccontextmanager
async def open_switchboard(transport: Transport, nearby: Nearby | None = None) -> AsyncIterator[Switchboard]:
    """The links outlive a cancellation of the block, so that its last messages still go out."""

    async def take_connections(task_status: trio.TaskStatus[Switchboard]) -> None:
        async with trio.open_nursery() as nursery:
            switchboard = Switchboard(transport, nursery, nearby)
            with transport.keyring.watched(switchboard.follow_keys):
                task_status.started(switchboard)
                while True:
                    switchboard.adopt(await transport.accept())

    async with running(take_connections) as switchboard:
        try:
            yield switchboard
        finally:
            with trio.move_on_after(limits.FLUSH_SECONDS, shield=True):
                await switchboard.flush()
