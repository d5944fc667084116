"""What peers tell each other, and their users, about themselves."""

from typing import Annotated

import msgspec

from peerd.protocol.contact import Contact
from peerd.protocol.model import Blocks, CacheShape, Count, Positive

Name = Annotated[str, msgspec.Meta(pattern=r"^[\w./+-]{1,64}\Z")]


class SpanInfo(msgspec.Struct, frozen=True):
    """What a span offers. `service` is where its links are opened."""

    service: Name
    blocks: Blocks
    path: Name
    quantization: Name
    precision: str
    rewinds: bool
    cache: CacheShape
    cache_bytes: Count
    max_length: Positive
    device: Annotated[str, msgspec.Meta(max_length=64)] = "cpu"


class SpanLoad(msgspec.Struct, frozen=True, tag="span_load"):
    span: SpanInfo
    legs: Count = 0
    reserved_bytes: Count = 0
    cached_bytes: Count = 0
    seconds_per_block: Annotated[float, msgspec.Meta(gt=0)] | None = (
        None  # for one token; None until measured
    )


class PeerRecord(msgspec.Struct, frozen=True):
    contact: Contact
    sequence: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    model: str  # the manifest's digest
    release: Name
    lifetime: Annotated[float, msgspec.Meta(gt=0, le=86400)]
    spans: tuple[SpanLoad, ...] = ()
    sessions: Count | None = None  # None while the peer takes no requests
    tasks: Count = 0
    leaving: bool = False
    wire: Positive = 1  # tells a later release which messages this peer understands

    @property
    def peer(self) -> str:
        return self.contact.peer


class SignedRecord(msgspec.Struct, frozen=True, array_like=True):
    """An encoded `PeerRecord`. Its age travels with it, so that no two clocks are ever compared."""

    payload: bytes
    signature: bytes
    age: Annotated[float, msgspec.Meta(ge=0)] = 0.0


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
