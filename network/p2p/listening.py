"""The listening socket, and the addresses at which others can reach it."""

import errno
import ipaddress
import socket

import psutil
import trio

from peerd.network.transport import PortInUse
from peerd.protocol import limits
from peerd.protocol.contact import Address
from peerd.protocol.errors import SetupError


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


def reachable_addresses(listener: socket.socket) -> tuple[Address, ...]:
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_unspecified:
        return (Address(host, port),)
    down = {name for name, status in psutil.net_if_stats().items() if not status.isup}
    found = dict.fromkeys(
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name not in down and entry.family in (socket.AF_INET, listener.family)
    )
    usable = sorted((ip for ip in found if not ip.is_link_local), key=lambda ip: (ip.is_loopback, ip.version))
    return tuple(Address(str(ip), port) for ip in usable[: limits.ADDRESSES_PER_PEER])
