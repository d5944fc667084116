"""What peers tell each other about themselves."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from peerd.protocol import limits, version
from peerd.protocol.membership.contact import Contact, PeerId
from peerd.protocol.membership.naming import label_of
from peerd.protocol.model import Adapters, Blocks, CacheShape, Count, Footprint, Positive

Name = Annotated[str, msgspec.Meta(pattern=r"^[\w./+-]{1,64}\Z")]
PEER_NAME = r"^\w[\w.-]{0,31}\Z"
PeerName = Annotated[str, msgspec.Meta(pattern=PEER_NAME)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=86400)]
# Counts the uses of `swarmctl serve`. A peer that does not know the default gives its own model, with -1.
Serial = Annotated[int, msgspec.Meta(ge=-1, le=2**53)]
PROBLEM_CHARACTERS = 600
PATH_CHARACTERS = 255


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
    backward: CacheShape | None = None  # the least that a backward leg reserves; None if it has none
    adapters: Adapters = ()
    divisible: bool = False  # a leg may be any part of it; older peers do not say


class SpareProgress(msgspec.Struct, frozen=True, order=True):
    """A session that a span follows as a warm spare for these blocks."""

    blocks: Blocks
    cached: Count
    tokens: Count


class SpanLoad(msgspec.Struct, frozen=True, tag="span_load"):
    span: SpanInfo
    legs: Count = 0
    reserved_bytes: Count = 0
    cached_bytes: Count = 0
    seconds_per_block: Annotated[float, msgspec.Meta(gt=0, le=86400)] | None = (
        None  # for one token; None until measured
    )
    draining: bool = False  # it takes no new sessions, and its own are to go elsewhere
    spares: Annotated[tuple[SpareProgress, ...], msgspec.Meta(max_length=limits.SPARES_PER_SPAN)] = ()
    reading: Seconds | None = None  # for a block and a token at the start of a prompt; None until measured


class DeviceOffer(msgspec.Struct, frozen=True):
    """One device: what the model costs there, how much of it a peer may use, and how fast it is."""

    footprint: Footprint
    memory: Count
    bytes_per_second: Annotated[float, msgspec.Meta(ge=1, le=1e16)] = 1e10  # a token reads each weight once


class Offer(msgspec.Struct, frozen=True):
    """What a peer could hold. Its `devices` fill in order, with one span each."""

    devices: Annotated[tuple[DeviceOffer, ...], msgspec.Meta(min_length=1)] = msgspec.field(name="rooms")
    cache: Positive | None  # bytes on each device, if its owner chose
    max_length: Positive
    movable: bool  # False if its owner chose the blocks
    on_disk: tuple[Blocks, ...] = ()
    only_on_disk: bool = False  # neither the Hub nor members can give it other blocks
    adapters: Adapters = ()


class Claim(msgspec.Struct, frozen=True):
    """The blocks that a peer is about to hold, in place of any that it holds."""

    blocks: Blocks
    stage: Annotated[str, msgspec.Meta(max_length=200)] = ""  # of the loading; empty before it has begun
    done: Count = 0  # bytes of that stage
    total: Count = 0


class Intent(msgspec.Struct, frozen=True, tag="intent"):
    offer: Offer | None = None  # None for a peer that is only an entry
    claim: Claim | None = None
    quantization: Name | None = None  # which joiners take, unless told otherwise
    paused: bool = False  # by its owner; it offers nothing until it is resumed
    stopping: bool = False  # it is handing its sessions over, and takes no new ones


class DefaultModel(msgspec.Struct, frozen=True, order=True, array_like=True):
    """The model of followers, and of requests that name none. The greatest is in force."""

    serial: Serial
    digest: str


class ModelsState(msgspec.Struct, frozen=True, omit_defaults=True):
    default: DefaultModel | None = None
    open: Annotated[tuple[str, ...], msgspec.Meta(max_length=2 * limits.MODELS)] = ()  # digests, shortened
    finishing: bool = False  # requests that began here before that default may still run
    stuck: bool = False  # it knows of a newer default, and has failed to open it
    follows: bool = False  # its owner named no model
    moving: bool = False  # it is on its way to the default
    memory: tuple[Count, ...] = ()  # of a follower's devices
    problem: Annotated[str, msgspec.Meta(max_length=PROBLEM_CHARACTERS)] = ""  # why it could not follow


class Incarnation(msgspec.Struct, frozen=True, array_like=True):
    """One start of a peer. It tells a restart from a twin: a second process with the same key."""

    id: int
    seconds: Annotated[float, msgspec.Meta(ge=0)] = 0.0  # since it began
    displaced: int | None = None  # the other run whose record this one last outranked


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
    intent: Intent = Intent()
    inbound: bool = True  # False if nobody can dial it, so that it keeps connections to those who can be
    round_trips: Annotated[dict[PeerId, Seconds], msgspec.Meta(max_length=limits.ROUND_TRIPS)] = {}
    run: Incarnation | None = None
    models: ModelsState = ModelsState()
    name: PeerName | None = None  # chosen by its owner, so not always unique
    key_mark: Annotated[bytes, msgspec.Meta(max_length=32)] = b""  # tells which key it has, after a removal
    received_weight_bytes: Count = 0  # from other members, since it started
    # Unless it is the default. The commands that are offered for this peer need it.
    state_dir: Annotated[str, msgspec.Meta(max_length=PATH_CHARACTERS)] | None = None

    @property
    def peer(self) -> str:
        return self.contact.peer

    @property
    def label(self) -> str:
        return label_of(self.peer, self.name)


class SignedRecord(msgspec.Struct, frozen=True, array_like=True):
    """An encoded `PeerRecord`. Its age travels with it, so that no two clocks are ever compared."""

    payload: bytes
    signature: bytes
    age: Annotated[float, msgspec.Meta(ge=0)] = 0.0


class Rumour(msgspec.Struct, frozen=True, array_like=True):
    """A record as it is passed on. Its peer answers a doubt by signing a newer one."""

    signed: SignedRecord
    doubted: bool = False  # somebody failed to reach its peer


def misfit(record: PeerRecord, total: int | None) -> str | None:
    """Why it cannot be of a model with so many blocks. Without a number, why it can be of none."""
    claimed = [load.span.blocks for load in record.spans]
    if claim := record.intent.claim:
        claimed.append(claim.blocks)
    if offer := record.intent.offer:
        claimed += offer.on_disk
        for device in offer.devices:
            if total and (count := len(device.footprint.block_bytes)) != total:
                return f"{record.peer} gives the sizes of {count} blocks, not {total}"
    for blocks in claimed:
        if not blocks.start < blocks.end <= (total or blocks.end):
            return f"{record.peer} claims blocks {blocks} of {total or 'its model'}"
    return None


def entries_among(records: Sequence[PeerRecord]) -> list[Contact]:
    """An older peer would answer for its own model whichever was asked for."""
    if len({record.model for record in records}) > 1:
        records = [record for record in records if record.wire >= version.MODELS_WIRE]
    entries = [r.contact for r in records if r.sessions is not None and r.inbound and not r.intent.stopping]
    return entries[: limits.ENTRIES_OFFERED]
