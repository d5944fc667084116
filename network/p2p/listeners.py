"""The listening sockets, and the addresses at which others can reach them.

They are our own, because the library raises nothing for a used port, and lets two hosts share one.
"""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence

import trio

from peerd.network.p2p.interfaces import dialable_hosts
from peerd.network.transport import PortInUse
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address

# Says which of this machine's addresses to listen on now.
ChooseHosts = Callable[[], Awaitable[Sequence[str]]]


class Listener:
    """Stays on its first socket, or with `follow` has one for each host that it names."""

    def __init__(self, first: socket.socket, follow: ChooseHosts | None) -> None:
        host, port = first.getsockname()[:2]
        self.port: int = port
        self.addresses: tuple[Address, ...] = (Address(host, port),)
        self.sockets: dict[str, socket.socket] = {host: first}
        self._follow = follow
        self._wildcard = ipaddress.ip_address(host).is_unspecified

    @property
    def can_move(self) -> bool:
        return self._wildcard or self._follow is not None

    async def refresh(self) -> None:
        if self._wildcard:
            found = [Address(host, self.port) for host in dialable_hosts(ipv6="::" in self.sockets)]
        elif self._follow:
            await self._move_to(await self._follow())
            found = [Address(host, sock.getsockname()[1]) for host, sock in self.sockets.items()]
        else:
            return
        self.addresses = tuple(found[: limits.ADDRESSES_PER_PEER]) or self.addresses

    async def _move_to(self, hosts: Sequence[str]) -> None:
        for host in hosts:
            if host not in self.sockets:
                with contextlib.suppress(SetupError):  # A new address may not be usable yet.
                    self.sockets[host] = await self._bind_near_port(host)
        if kept := {host: self.sockets.pop(host) for host in dict.fromkeys(hosts) if host in self.sockets}:
            self.close()
            self.sockets = kept

    async def _bind_near_port(self, host: str) -> socket.socket:
        try:
            return await bind(Address(host, self.port))
        except PortInUse:
            return await bind(Address(host, 0))

    def close(self) -> None:
        while self.sockets:
            _, sock = self.sockets.popitem()
            trio.lowlevel.notify_closing(sock.fileno())
            sock.close()


async def bind(address: Address) -> socket.socket:
    try:
        found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot listen on {address}: no machine is named {address.host}") from error
    # Always the same choice, IPv4 first, so that a second peer meets the first one's socket.
    family, _, _, _, target = min(found, key=lambda entry: (entry[0], entry[4]))
    try:
        # Sets SO_REUSEADDR, which lets a restart rebind at once, and not SO_REUSEPORT, which shares a port.
        listener = socket.create_server(
            target, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=target[0] == "::"
        )
    except (OSError, ValueError) as error:
        raise _refusal(address, error) from error
    listener.setblocking(False)
    return listener


def _refusal(address: Address, error: Exception) -> SetupError:
    start = f"cannot listen on {address}"
    match getattr(error, "errno", None):
        case errno.EADDRINUSE:
            return PortInUse(f"{start}: the port is in use. Stop what uses it, or choose another port.")
        case errno.EADDRNOTAVAIL:
            return SetupError(
                f"{start}: {address.host} is not an address of this machine. Use 0.0.0.0 for all of them."
            )
        case errno.EACCES:
            return SetupError(f"{start}: permission denied. Choose a port above 1023.")
        case _:
            return SetupError(f"{start}: {error}")
