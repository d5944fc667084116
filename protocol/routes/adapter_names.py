"""Which adapter a request's name stands for, and which peers serve it."""

from collections.abc import Mapping, Sequence

import msgspec

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, NoRoute, SetupError
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import AdapterId, Adapters, Blocks
from peerd.protocol.requests.options import show

_LISTED_NAMES = 32


class AdapterStatus(msgspec.Struct, frozen=True):
    name: str
    digest: str
    peers: list[str]
    missing: list[Blocks]  # that no peer serves with it


def check_announceable(adapters: Adapters, devices: int) -> None:
    """A record lists them in its offer and in each device's span, and nobody takes one that is too large."""
    if len(msgspec.msgpack.encode(adapters)) * (devices + 1) > limits.RECORD_BYTES // 2:
        raise SetupError(
            f"{len(adapters)} adapters on {devices} devices are more than one peer can announce. "
            "Give them shorter names, or run several peers with fewer devices each."
        )


def adapters_of(record: PeerRecord) -> set[AdapterId]:
    """All of a peer's spans have the same. Its offer tells of them while it loads or moves."""
    offered = record.intent.offer.adapters if record.intent.offer else ()
    return {*offered, *(adapter for load in record.spans for adapter in load.span.adapters)}


def adapters_among(records: Sequence[PeerRecord]) -> list[AdapterId]:
    return sorted({adapter for record in records for adapter in adapters_of(record)})


def serving(adapter: AdapterId | None, records: list[PeerRecord]) -> list[PeerRecord]:
    return records if adapter is None else [record for record in records if adapter in adapters_of(record)]


def choose_adapter(name: str | None, digest: str | None, records: list[PeerRecord]) -> AdapterId | None:
    """A resumed call has a `digest`, and keeps to it whatever the swarm now serves."""
    if name is None:
        return None
    if digest is not None:
        return AdapterId(name, digest)
    return adapter_named(name, {each: serving(each, records)[0].label for each in adapters_among(records)})


def adapter_named(name: str, served: Mapping[AdapterId, str]) -> AdapterId:
    """`served` gives a peer for each."""
    versions = [adapter for adapter in served if adapter.name == name]
    if not versions:
        names = ", ".join(sorted({adapter.name for adapter in served})[:_LISTED_NAMES])
        raise InvalidRequest(f"adapter {show(name)} is unknown: this swarm serves {names or 'no adapters'}")
    if len(versions) > 1:
        where = " and ".join(f"{each} on {served[each]}" for each in versions)
        raise NoRoute(
            f"peers serve different files as adapter {name}, such as {where}; start them with the same "
            "files, or with different names (`swarmctl status` lists them)"
        )
    return versions[0]
