"""Between our addresses and libp2p's. What has no counterpart is left out.

So a name with an underscore, or an IPv6 address with a zone, can be dialled, but is not passed on.
"""

import contextlib
import ipaddress
from collections.abc import Iterable

import msgspec
from multiaddr import Multiaddr
from multiaddr.exceptions import Error as MultiaddrError

from peerd.protocol import limits
from peerd.protocol.membership.contact import Address


def to_multiaddrs(addresses: Iterable[Address]) -> list[Multiaddr]:
    converted = []
    for address in addresses:
        try:
            kind = f"ip{ipaddress.ip_address(address.host).version}"
        except ValueError:
            kind = "dns"
        with contextlib.suppress(ValueError, MultiaddrError):
            converted.append(Multiaddr(f"/{kind}/{address.host}/tcp/{address.port}"))
    return converted


def from_multiaddrs(multiaddrs: Iterable[Multiaddr]) -> tuple[Address, ...]:
    converted = []
    for multiaddr in multiaddrs:
        with contextlib.suppress(ValueError, LookupError, MultiaddrError, msgspec.ValidationError):
            match str(multiaddr).split("/"):
                case ["", "ip4" | "ip6" | "dns" | "dns4" | "dns6", host, "tcp", port, *_]:
                    converted.append(msgspec.convert((host, int(port)), Address))
    return tuple(dict.fromkeys(converted))[: limits.ADDRESSES_PER_PEER]
