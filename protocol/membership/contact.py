"""Where a peer can be dialled."""

import ipaddress
from typing import Annotated

import msgspec

from peerd.protocol import limits


class Address(msgspec.Struct, frozen=True, array_like=True):
    """`host` is an IPv4 or IPv6 address, without brackets, or a DNS name."""

    host: Annotated[str, msgspec.Meta(pattern=r"^[\w.:%-]{1,253}\Z")]
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


PeerId = Annotated[str, msgspec.Meta(pattern=r"^[\w-]{1,64}\Z")]


class Contact(msgspec.Struct, frozen=True, array_like=True):
    peer: PeerId
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=limits.ADDRESSES_PER_PEER)] = ()

    @property
    def is_loopback(self) -> bool:
        return all(address.is_loopback for address in self.addresses)


def short_id(peer: str) -> str:
    """Every id starts alike, so the end tells them apart."""
    return "…" + peer[-6:]
