"""The transport put together: its start and stop, and what becomes of each connection."""

import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING

import msgspec
import trio
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from peerd.network.p2p import dialer, interfaces, keys
from peerd.network.p2p.buffered import WrongKey
from peerd.network.p2p.handshake import HANDSHAKE_SECONDS, PIPE_PROTOCOL, Credentials
from peerd.network.p2p.listeners import ChooseHosts, Listener, bind
from peerd.network.p2p.opening import Arrival
from peerd.network.p2p.pipe import SecuredPipe
from peerd.network.p2p.pool import Pool
from peerd.network.p2p.refusals import Refusals
from peerd.network.transport import BULK_GREETING, Pipe, PipeBroken
from peerd.protocol import limits
from peerd.protocol.doctor.examination import Refusal
from peerd.protocol.lifetime import next_beat
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.stock import TICKET_BYTES
from peerd.protocol.wire.keyring import Keyring

if TYPE_CHECKING:
    from peerd.network.p2p.discovery import Discovery

_CONTACT_BYTES = 8192
_OUT_OF_FILES_SECONDS = 0.1


class Node:
    """A `Transport`. Others should dial `addresses`; a client has none, and its `port` is 0."""

    def __init__(
        self, identity: keys.Identity, pool: Pool, listener: Listener | None, announce: Address | None
    ) -> None:
        self.peer = identity.peer
        self.keyring = pool.credentials.keyring
        self.port = listener.port if listener else 0
        self.admit_bulk: Callable[[bytes, socket.socket], None] = lambda ticket, sock: sock.close()
        self._listener = listener
        self._announced = (Address(announce.host, announce.port or self.port),) if announce else ()
        self._refusals = Refusals()
        self._identity = identity
        self._pool = pool
        self._arrivals, self._arrived = trio.open_memory_channel[Pipe](limits.CONNECTIONS)
        self._serving = trio.CancelScope(shield=True)
        self._discovery: Discovery | None = None
        if listener:
            # Imported here, because clients must start fast and never need it.
            from peerd.network.p2p import discovery

            self._discovery = discovery.Discovery(identity, lambda: self.addresses, pool)

    @property
    def addresses(self) -> tuple[Address, ...]:
        return self._announced or self._listener.addresses if self._listener else ()

    @property
    def listening(self) -> tuple[Address, ...]:
        """Where its sockets are, whatever it announces."""
        return self._listener.addresses if self._listener else ()

    @property
    def refusals(self) -> Sequence[Refusal]:
        return self._refusals.recent()

    async def dial(self, contact: Contact, key: bytes | None = None) -> Pipe:
        connection = await dialer.dial(self._pool, contact, PIPE_PROTOCOL, key)
        introduction = msgspec.msgpack.encode(Contact(self.peer, self.addresses))
        try:
            await connection.send(encode_varint_prefixed(introduction))
        except BaseException:
            connection.close()
            raise
        if self._discovery:
            self._discovery.meet(contact)
        return connection

    async def accept(self) -> Pipe:
        try:
            return await self._arrived.receive()
        except trio.EndOfChannel:
            raise PipeBroken("this peer has stopped") from None

    def sign(self, data: bytes) -> bytes:
        return self._identity.sign(data)

    def verify(self, peer: str, data: bytes, signature: bytes) -> bool:
        return keys.verify(peer, data, signature)

    async def discover(self, topic: str) -> Sequence[Contact]:
        await trio.lowlevel.checkpoint()
        return await self._discovery.discover(topic) if self._discovery else []

    async def _serve(self, listener: Listener) -> None:
        with contextlib.closing(listener), self._serving:
            async with trio.open_nursery() as nursery:
                for sock in listener.sockets.values():
                    nursery.start_soon(self._take_calls, sock, nursery)
                if listener.can_move:
                    await self._follow_machine(listener, nursery)

    async def _follow_machine(self, listener: Listener, nursery: trio.Nursery) -> None:
        hosts: set[str] = set()
        while True:
            served = set(listener.sockets.values())
            with contextlib.suppress(OSError):  # Listing interfaces needs a spare file.
                before, hosts = hosts, set(interfaces.own_hosts())
                self._pool.close_stranded(before - hosts)
                await listener.refresh()
            for sock in set(listener.sockets.values()) - served:
                nursery.start_soon(self._take_calls, sock, nursery)
            await next_beat(limits.ADDRESS_POLL_SECONDS)

    async def _take_calls(self, sock: socket.socket, nursery: trio.Nursery) -> None:
        while sock.fileno() != -1:
            try:
                await trio.lowlevel.wait_readable(sock.fileno())
                accepted, (host, *_) = sock.accept()
                arrival = self._pool.add_inbound(accepted, interfaces.plain_host(host))
            except (BlockingIOError, ConnectionError, PipeBroken, trio.ClosedResourceError):
                continue
            except OSError:
                await trio.sleep(_OUT_OF_FILES_SECONDS)
            else:
                nursery.start_soon(self._welcome, arrival)

    async def _welcome(self, arrival: Arrival) -> None:
        assert self._discovery
        wire = arrival.wire
        try:
            with trio.fail_after(HANDSHAKE_SECONDS):
                if await wire.starts_with(BULK_GREETING):
                    opening = await wire.read(len(BULK_GREETING) + TICKET_BYTES)
                    self.admit_bulk(opening[-TICKET_BYTES:], wire.duplicate())
                    return self._pool.drop(wire)
                secured = await self._pool.credentials.secure_inbound(arrival)
                connection = self._pool.start(secured)
                protocol = await connection.accept_stream([PIPE_PROTOCOL, self._discovery.protocol])
                caller = await _read_introduction(connection) if protocol == PIPE_PROTOCOL else None
            if self.keyring.keys.objection(connection.remote, connection.key):
                self._refusals.note(arrival.caller)
                if caller is None:  # only a pipe can carry the reason
                    raise WrongKey
            elif caller:
                self._discovery.meet(caller)
            self._pool.establish(wire)
            if protocol == PIPE_PROTOCOL:
                self._arrivals.send_nowait(connection)
            else:
                await self._discovery.answer(connection)
        except WrongKey:
            self._refusals.note(arrival.caller)
            self._pool.drop(wire)
        except Exception:  # Whatever a remote makes the library raise costs it this connection, and no more.
            self._pool.drop(wire)

    def _stop(self) -> None:
        self._serving.cancel()
        self._arrivals.close()
        self._pool.close()


async def _read_introduction(connection: SecuredPipe) -> Contact:
    encoded = await read_varint_prefixed_bytes_limited(connection, _CONTACT_BYTES)  # type: ignore[arg-type]
    return Contact(connection.remote, msgspec.msgpack.decode(encoded, type=Contact).addresses)


@contextlib.asynccontextmanager
async def open_transport(
    secret: bytes,
    swarm_key: bytes | Keyring,
    *,
    listen: Address | None = None,
    announce: Address | None = None,
    follow: ChooseHosts | None = None,
    connections: int | None = None,
) -> AsyncIterator[Node]:
    """Without `listen`, a client. With `follow`, it moves from there to the hosts named, keeping its port.

    Pipes work until the block is left, even after it was cancelled.
    """
    identity = keys.Identity(secret)
    credentials = Credentials(identity, swarm_key if isinstance(swarm_key, Keyring) else Keyring(swarm_key))
    failure: BaseException | None = None
    with contextlib.ExitStack() as stack:
        listener = None
        if listen:
            listener = stack.enter_context(contextlib.closing(Listener(await bind(listen), follow)))
            await listener.refresh()
        async with trio.open_nursery() as nursery:
            node = Node(
                identity, Pool(nursery, credentials, connections or limits.CONNECTIONS), listener, announce
            )
            if listener:
                nursery.start_soon(node._serve, listener)
            try:
                yield node
            except BaseException as error:
                # Raised outside the nursery, which would wrap it in a group.
                failure = error
            node._stop()
            nursery.cancel_scope.shield = True
    if failure is not None:
        raise failure
