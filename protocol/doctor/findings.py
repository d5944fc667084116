"""What `swarmctl doctor` observes, and the form and words of its findings."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from peerd.protocol.doctor.examination import Dial, Examination, contact_of
from peerd.protocol.doctor.status import PeerStatus, Status
from peerd.protocol.membership.hints import adding_a_peer
from peerd.protocol.model import Manifest

Level = Literal["fault", "warning", "note"]

_NAMED_PEERS = 6


class Finding(msgspec.Struct, frozen=True):
    """Only a fault means that the swarm falls short."""

    level: Level
    check: str
    message: str
    fix: str
    peers: list[str] = []


class Machine(msgspec.Struct, frozen=True):
    memory_bytes: int
    available_bytes: int
    swapped_in_per_second: float  # bytes
    kernel_problem: str | None


class Visit(msgspec.Struct, frozen=True):
    """What this machine learned as a client. It stops at the first step that fails."""

    knocks: list[Dial] = []  # at the peers that it knew of beforehand
    manifest: Manifest | None = None
    status: Status | None = None
    examination: Examination | None = None
    dials: list[Dial] = []  # to the other peers
    failure: str | None = None
    others: list[Manifest] = []  # the models beside the default


class Observations(msgspec.Struct, frozen=True):
    machine: Machine
    visit: Visit
    invited: bool  # False if the swarm is that of this machine's state folder
    local_problem: str | None = None  # why this machine's peer gave no invite
    local_starting: bool = False  # it gave none, though its process runs
    remembered: Manifest | None = None  # by the state folder
    other_key: bool = False  # the state folder's is not the invite's
    given: Manifest | None = None  # the model that the user named
    standbys: frozenset[str] = frozenset()  # whom the invites name besides their issuers
    on_loopback: frozenset[str] = frozenset()  # those dialled whose addresses are all on loopback


def listed(names: Sequence[str], joint: str = "and") -> str:
    if len(names) > _NAMED_PEERS:
        names = [*names[: _NAMED_PEERS - 1], f"{len(names) - _NAMED_PEERS + 1} more"]
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if names[1:] else "".join(names)


def named(status: Status, peers: Sequence[str], joint: str = "and") -> str:
    return listed([status.label(peer) for peer in peers], joint)


def is_loopback(peer: PeerStatus) -> bool:
    return bool(peer.addresses) and contact_of(peer).is_loopback


def model_to_name(status: Status) -> str | None:
    """What a joiner must type to get the status's model. The default needs no name."""
    return None if status.model == status.models[0] else status.model.partition("#")[0]


def joining(status: Status, *options: str) -> str:
    """How a further peer for the status's model is started."""
    ready = [peer for peer in status.peers if peer.state not in ("starting", "loading", "draining")]
    inviter = min(ready, key=lambda peer: (is_loopback(peer), peer.id != status.self), default=None)
    return adding_a_peer(
        inviter.label if inviter else "any peer that is ready",
        *options,
        model=model_to_name(status),
        loopback=inviter is not None and is_loopback(inviter),
    )
