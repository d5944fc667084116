"""The transport put together: its start and stop, and what becomes of each connection."""

import contextlib
import socket
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

import msgspec
import trio
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from peerd.network.p2p import dialer, keys, listening
from peerd.network.p2p.connection import Connection
from peerd.network.p2p.handshake import HANDSHAKE_SECONDS, Buffered, Credentials
from peerd.network.p2p.pool import Pool
from peerd.network.p2p.wire import Wire
from peerd.network.transport import Pipe, PipeBroken
from peerd.protocol import limits
from peerd.protocol.contact import Address, Contact
from peerd.protocol.examination import Refusal

if TYPE_CHECKING:
    from peerd.network.p2p.discovery import Discovery

# The side that dials first sends its `Contact`, with a varint length. All later bytes are the pipe's.
PIPE_PROTOCOL = "/peerd/pipe/1.0.0"
_CONTACT_BYTES = 8192
_OUT_OF_FILES_SECONDS = 0.1


class Node:
    """A `Transport`. Others should dial `addresses`; a client has none, and its `port` is 0."""

    def __init__(
        self, identity: keys.Identity, pool: Pool, addresses: tuple[Address, ...], port: int
    ) -> None:
        self.peer = identity.peer
        self.addresses = addresses
        self.port = port
        self.refusals: Sequence[Refusal] = ()
        self._identity = identity
        self._pool = pool
        self._arrivals, self._arrived = trio.open_memory_channel[Pipe](limits.CONNECTIONS)
        self._serving = trio.CancelScope(shield=True)
        self._discovery: Discovery | None = None
        if addresses:
            # Imported here, because clients must start fast and never need it.
            from peerd.network.p2p import discovery

            self._discovery = discovery.Discovery(identity, addresses, pool)

    async def dial(self, contact: Contact) -> Pipe:
        connection = await dialer.dial(self._pool, contact, PIPE_PROTOCOL)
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

    async def _serve(self, listener: socket.socket) -> None:
        with listener, self._serving:
            async with trio.open_nursery() as nursery:
                while True:
                    await trio.lowlevel.wait_readable(listener.fileno())
                    try:
                        wire, protected = self._pool.add_inbound(listener.accept()[0])
                    except (BlockingIOError, ConnectionError, PipeBroken):
                        continue
                    except OSError:
                        await trio.sleep(_OUT_OF_FILES_SECONDS)
                    else:
                        nursery.start_soon(self._welcome, wire, protected)

    async def _welcome(self, wire: Wire, protected: Buffered) -> None:
        assert self._discovery
        try:
            with trio.fail_after(HANDSHAKE_SECONDS):
                secured = await self._pool.credentials.secure(wire, protected, expected=None)
                connection = self._pool.start(secured)
                protocol = await connection.accept_stream([PIPE_PROTOCOL, self._discovery.protocol])
                if protocol == PIPE_PROTOCOL:
                    self._discovery.meet(await _read_introduction(connection))
            self._pool.establish(wire)
            if protocol == PIPE_PROTOCOL:
                self._arrivals.send_nowait(connection)
            else:
                await self._discovery.answer(connection)
        except Exception:  # Whatever a remote makes the library raise costs it this connection, and no more.
            self._pool.drop(wire)

    def _stop(self) -> None:
        self._serving.cancel()
        self._arrivals.close()
        self._pool.close()


async def _read_introduction(connection: Connection) -> Contact:
    encoded = await read_varint_prefixed_bytes_limited(connection, _CONTACT_BYTES)  # type: ignore[arg-type]
    return Contact(connection.remote, msgspec.msgpack.decode(encoded, type=Contact).addresses)


@contextlib.asynccontextmanager
async def open_transport(
    secret: bytes, swarm_key: bytes, *, listen: Address | None = None, announce: Address | None = None
) -> AsyncIterator[Node]:
    """Without `listen`, a client. Pipes work until the block is left, even after it was cancelled."""
    identity = keys.Identity(secret)
    credentials = Credentials(identity, swarm_key)
    failure: BaseException | None = None
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(await listening.bind(listen)) if listen else None
        port = listener.getsockname()[1] if listener else 0
        addresses: tuple[Address, ...] = ()
        if listener and announce:
            addresses = (Address(announce.host, announce.port or port),)
        elif listener:
            addresses = listening.reachable_addresses(listener)
        async with trio.open_nursery() as nursery:
            node = Node(identity, Pool(nursery, credentials), addresses, port)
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
