"""A swarm as `swarmctl status` shows it."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from peerd.protocol.doctor.health import single_losses, taking_sessions, usable_context
from peerd.protocol.membership.models import by_name, seen_from, short_digest
from peerd.protocol.membership.naming import label_of
from peerd.protocol.membership.records import Claim, PeerRecord, SpareProgress
from peerd.protocol.model import AdapterId, Blocks, ModelInfo
from peerd.protocol.routes.adapter_names import AdapterStatus, adapters_among, serving
from peerd.protocol.routes.routing import missing_blocks

PeerState = Literal["serving", "loading", "draining", "paused", "entry", "starting", "silent", "left"]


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
    state: PeerState
    loading: Claim | None
    inbound: bool  # False if it is reachable only over connections that it opened
    precision: str | None  # native peers that give the same one compute the same bits
    engine: str | None = None  # of its first span, whereas `path` names those of all
    model: str | None = None  # None in an older peer's answer
    wire: int = 1  # likewise
    name: str | None = None
    received_weight_bytes: int = 0
    spares: list[SpareProgress] = []  # one for each leg that it is a warm spare for
    device: str | None = None
    state_dir: str | None = None  # None if it is the default

    def __post_init__(self) -> None:
        """Derived here, so that an older peer's answer has it too."""
        msgspec.structs.force_setattr(self, "engine", self.path and self.path.partition("+")[0])

    @property
    def blocks(self) -> Blocks | None:
        return None if self.start is None or self.end is None else Blocks(self.start, self.end)

    @property
    def label(self) -> str:
        return label_of(self.id, self.name)


class Status(msgspec.Struct, frozen=True):
    model: str
    blocks: int
    self: str
    ready: bool
    missing: list[Blocks]
    gone: list[PeerStatus]
    peers: list[PeerStatus]
    context: int  # the model's
    usable_context: int  # the longest session that fits while no other runs
    single_losses: list[str]  # the peers without any one of which the swarm would stop
    adapters: list[AdapterStatus] = []
    models: list[str] = []  # all that the swarm serves, its default first

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "models", self.models or [self.model])

    def label(self, peer: str) -> str:
        known = (each.label for each in (*self.peers, *self.gone) if each.id == peer)
        return next(known, label_of(peer, None))

    def without_other_models(self) -> "Status":
        ours = (None, self.model)
        return msgspec.structs.replace(
            self,
            peers=[peer for peer in self.peers if peer.model in ours],
            gone=[peer for peer in self.gone if peer.model in ours],
        )

    @property
    def unclaimed(self) -> list[Blocks]:
        """The missing blocks that nobody is loading."""
        held = missing_blocks(self.missing, self.blocks)
        return missing_blocks([*held, *(p.loading.blocks for p in self.peers if p.loading)], self.blocks)


def _state(record: PeerRecord) -> PeerState:
    if record.intent.claim:
        return "loading"
    if record.intent.stopping or any(load.draining for load in record.spans):
        return "draining"
    if record.intent.paused:
        return "paused"
    if record.spans:
        return "serving"
    return "starting" if record.sessions is None else "entry"


def peer_status(record: PeerRecord, model: str | None = None, *, gone: bool = False) -> PeerStatus:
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
        state=("left" if record.leaving else "silent") if gone else _state(record),
        loading=None if gone else record.intent.claim,
        inbound=record.inbound,
        precision="+".join(dict.fromkeys(span.precision for span in spans)) or None,
        model=model,
        wire=record.wire,
        name=record.name,
        received_weight_bytes=record.received_weight_bytes,
        spares=[] if gone else [spare for load in record.spans for spare in load.spares],
        device="+".join(dict.fromkeys(span.device for span in spans)) or None,
        state_dir=record.state_dir,
    )


def _adapter_status(adapter: AdapterId, live: Sequence[PeerRecord], total: int) -> AdapterStatus:
    records = serving(adapter, list(live))
    missing = missing_blocks((holder.span.blocks for holder in taking_sessions(records)), total)
    return AdapterStatus(adapter.name, adapter.digest, sorted(record.peer for record in records), missing)


def status_of(
    model: ModelInfo,
    own: str,
    everyone: Sequence[PeerRecord],
    gone: Sequence[PeerRecord],
    served: Sequence[ModelInfo] = (),
) -> Status:
    """Lists every peer. All else speaks of `model`, which is one of those `served`."""
    names = {each.digest: name for name, each in by_name(info.manifest for info in served or [model]).items()}

    def name_of(digest: str) -> str:
        return names.get(digest) or short_digest(digest)

    live = seen_from(model, everyone)
    holders = taking_sessions(live)
    missing = missing_blocks((holder.span.blocks for holder in holders), model.blocks)
    peers = [peer_status(record, name_of(record.model)) for record in everyone]
    return Status(
        model=name_of(model.manifest.digest),
        blocks=model.blocks,
        self=own,
        ready=not missing,
        missing=missing,
        gone=[peer_status(record, name_of(record.model), gone=True) for record in gone],
        peers=sorted(peers, key=lambda p: (p.start is None, p.start, p.end, p.id)),
        context=model.context,
        usable_context=0 if missing else usable_context(holders, model.blocks, model.context),
        single_losses=[] if missing else single_losses(live, model.blocks),
        adapters=[_adapter_status(adapter, live, model.blocks) for adapter in adapters_among(live)],
        models=list(names.values()),
    )
