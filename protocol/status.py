"""A swarm as `swarmctl status` shows it."""

from collections.abc import Sequence

import msgspec

from peerd.protocol.model import Blocks, ModelInfo
from peerd.protocol.records import PeerRecord
from peerd.protocol.routing import holders_of, missing_blocks


class PeerStatus(msgspec.Struct, frozen=True):
    id: str
    start: int | None
    end: int | None
    legs: int
    cache_reserved_bytes: int
    cache_total_bytes: int
    cache_prefix_bytes: int
    max_length: int | None
    sessions: int
    tasks: int
    path: str | None
    quantization: str | None
    tokens_per_second: float | None  # through this peer's blocks alone
    addresses: list[str]
    version: str


class Status(msgspec.Struct, frozen=True):
    model: str
    blocks: int
    self: str
    ready: bool
    missing: list[Blocks]
    gone: list[PeerStatus]
    peers: list[PeerStatus]


def peer_status(record: PeerRecord) -> PeerStatus:
    spans = [load.span for load in record.spans]
    seconds = sum((load.seconds_per_block or 0) * load.span.blocks.count for load in record.spans)
    return PeerStatus(
        id=record.peer,
        start=min((span.blocks.start for span in spans), default=None),
        end=max((span.blocks.end for span in spans), default=None),
        legs=sum(load.legs for load in record.spans),
        cache_reserved_bytes=sum(load.reserved_bytes for load in record.spans),
        cache_total_bytes=sum(span.cache_bytes for span in spans),
        cache_prefix_bytes=sum(load.cached_bytes for load in record.spans),
        max_length=min((span.max_length for span in spans), default=None),
        sessions=record.sessions or 0,
        tasks=record.tasks,
        path="+".join(dict.fromkeys(span.path for span in spans)) or None,
        quantization=spans[0].quantization if spans else None,
        tokens_per_second=round(1 / seconds, 1) if seconds else None,
        addresses=[str(address) for address in record.contact.addresses],
        version=record.release,
    )


def status_of(model: ModelInfo, own: str, live: Sequence[PeerRecord], gone: Sequence[PeerRecord]) -> Status:
    missing = missing_blocks((holder.span.blocks for holder in holders_of(live)), model.blocks)
    peers = sorted(map(peer_status, live), key=lambda p: (p.start is None, p.start, p.end, p.id))
    lost = [peer_status(record) for record in gone]
    return Status(model.manifest.name, model.blocks, own, not missing, missing, lost, peers)
