"""Chooses where a peer listens, and opens its transport there."""

import ipaddress
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from peerd.daemon.open_files import affordable
from peerd.daemon.settings.peer_settings import Settings
from peerd.daemon.state.folder import State
from peerd.network.lan.neighbourhood import Neighbourhood
from peerd.network.p2p import Node, interfaces, open_transport
from peerd.network.transport import PortInUse
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.wire.keyring import Keyring

DEFAULT_PORT = 7433
_LOOPBACK = "127.0.0.1"


class _WayToSwarm:
    """Finds this machine's addresses that lead to the first seed with a route, or else loopback.

    If the swarm has moved to a network that none of those routes reach, members heard on a LAN show the way.
    """

    def __init__(self, seeds: Sequence[Contact], nearby: Neighbourhood) -> None:
        self._seeds = [[address for address in seed.addresses if not address.is_loopback] for seed in seeds]
        self._nearby = nearby
        # Only the way out matters here, so a name is not looked up again at every poll.
        self._resolved: dict[Address, list[str]] = {}

    @property
    def leaves_the_machine(self) -> bool:
        return any(self._seeds)

    async def hosts(self) -> list[str]:
        fallback: list[str] = []
        for addresses in [*self._seeds, *(contact.addresses for contact in self._nearby.contacts)]:
            targets = [target for address in addresses for target in await self._resolve(address)]
            sources = {target: source for target in targets if (source := _source_towards(target))}
            # A seed's container bridge often has the same address as one here.
            outward = [source for target, source in sources.items() if source != target]
            own = list(sources.values())[:1]
            if found := outward or [host for host in own if host in interfaces.lan_hosts()]:
                self._nearby.searching = False
                return list(dict.fromkeys(found))
            fallback = fallback or own
        self._nearby.searching = self.leaves_the_machine
        return fallback or [_LOOPBACK]

    async def _resolve(self, address: Address) -> list[str]:
        if address not in self._resolved:
            with suppress(OSError, ValueError), trio.move_on_after(limits.DIAL_SECONDS):
                found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)
                self._resolved[address] = [str(target[0]) for *_, target in found]
        return self._resolved.get(address, [])


def _source_towards(target: str) -> str | None:
    """Connecting a UDP socket asks the routing table, and sends nothing."""
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((target, DEFAULT_PORT))
        source = ipaddress.ip_address(probe.getsockname()[0])
        # While an interface comes up, IPv6 may offer an address that cannot be listened on.
        if not (source.is_unspecified or (source.version == 6 and source.is_link_local)):
            return str(source)
    return None


@asynccontextmanager
async def listening(
    settings: Settings, state: State, keyring: Keyring, seeds: Sequence[Contact], nearby: Neighbourhood
) -> AsyncIterator[Node]:
    way = _WayToSwarm(seeds, nearby)
    follow = way.hosts if settings.listen is None and way.leaves_the_machine else None
    host, port = settings.listen or ((await way.hosts())[0], None)
    async with AsyncExitStack() as stack:

        async def open_on(number: int) -> Node:
            transport = open_transport(
                state.secret,
                keyring,
                listen=Address(host, number),
                announce=settings.announce,
                follow=follow,
                connections=affordable(limits.CONNECTIONS),
            )
            return await stack.enter_async_context(transport)

        try:
            node = await open_on(port if port is not None else state.port or DEFAULT_PORT)
        except PortInUse as error:
            if port is not None:
                raise SetupError(f"{error} Port 0 in --listen picks a free one.") from None
            node = await open_on(0)
        yield node
