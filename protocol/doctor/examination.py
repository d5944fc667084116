"""What `swarmctl doctor` asks of each peer."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from peerd.protocol import limits
from peerd.protocol.doctor.status import PeerStatus, Status
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.records import PeerRecord

EXAMINER_SERVICE = "examiner"


class Refusal(msgspec.Struct, frozen=True):
    """Someone whom a peer lately turned away."""

    host: str
    reason: str


class UnusedGpu(msgspec.Struct, frozen=True):
    """One that a peer has and would use, if it could."""

    name: str  # a device's, or its maker's if no library lists it
    reason: str  # a clause
    fix: str


class Dial(msgspec.Struct, frozen=True):
    peer: str
    failure: str | None = None


class DialPeers(msgspec.Struct, frozen=True, tag="dial_peers"):
    contacts: Annotated[list[Contact], msgspec.Meta(max_length=limits.EXAMINED_NEIGHBOURS)]


class DialReport(msgspec.Struct, frozen=True, tag="dial_report"):
    dials: list[Dial]
    refusals: list[Refusal]
    unused_gpus: list[UnusedGpu] = []


class Examine(msgspec.Struct, frozen=True, tag="examine"):
    """Has every peer dial its neighbours. It goes through one peer, as a client cannot reach them all."""


class Examination(msgspec.Struct, frozen=True, tag="examination"):
    status: Status
    live: list[PeerRecord]
    reports: dict[str, DialReport]  # by the peer that dialled


def contact_of(peer: PeerStatus) -> Contact:
    parts = (address.rpartition(":") for address in peer.addresses)
    return Contact(peer.id, tuple(Address(host.strip("[]"), int(port)) for host, _, port in parts))


def neighbours(peer: str, ring: Sequence[Contact]) -> list[Contact]:
    """Those on both sides of it, so that every peer is dialled, and each pair tries both ways."""
    place = [contact.peer for contact in ring].index(peer)
    others = [*ring[place + 1 :], *ring[:place]]
    side = limits.EXAMINED_NEIGHBOURS // 2
    return others if len(others) <= 2 * side else others[:side] + others[-side:]
