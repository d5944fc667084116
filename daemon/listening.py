"""Chooses where a peer listens, and opens its transport there."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from peerd.daemon.settings import Settings
from peerd.daemon.state import State
from peerd.network.p2p import Node, open_transport
from peerd.network.transport import PortInUse
from peerd.protocol.contact import Address, Contact
from peerd.protocol.errors import SetupError

DEFAULT_PORT = 7433


async def _interface_towards(seeds: Sequence[Contact]) -> str:
    """Connecting a UDP socket asks the routing table, and sends nothing."""
    for address in (address for seed in seeds for address in seed.addresses if not address.is_loopback):
        try:
            family, *_, target = (await trio.socket.getaddrinfo(address.host, address.port))[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
        except (OSError, UnicodeError):
            continue
    return "127.0.0.1"


@asynccontextmanager
async def listening(
    settings: Settings, state: State, key: bytes, seeds: Sequence[Contact]
) -> AsyncIterator[Node]:
    host, port = settings.listen or (await _interface_towards(seeds), None)
    async with AsyncExitStack() as stack:

        async def open_on(number: int) -> Node:
            transport = open_transport(
                state.secret, key, listen=Address(host, number), announce=settings.announce
            )
            return await stack.enter_async_context(transport)

        try:
            node = await open_on(port if port is not None else state.port or DEFAULT_PORT)
        except PortInUse as error:
            if port is not None:
                raise SetupError(f"{error} Port 0 in --listen picks a free one.") from None
            node = await open_on(0)
        yield node
