"""What a swarm's records say about how much it can serve, and how much it can lose."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import Blocks
from peerd.protocol.placing.sharing import least_tokens, missing_memory
from peerd.protocol.routes.forecast import Forecaster
from peerd.protocol.routes.routing import Holder, draining_among, holders_of, longest_session, plan_route

_ALL_SPANS_UP_TO = 16
_ROOMIEST_PER_BLOCK = 3
_MEMORY_RECKONED_UP_TO = 16  # devices; the search takes their number to the third power


class Stage(NamedTuple):
    """Part of a token's trip: blocks on `peer`, or the link from it to `receiver`."""

    seconds: float
    peer: str
    blocks: Blocks | None = None
    receiver: str | None = None


class Slowest(msgspec.Struct, frozen=True):
    """A `Stage`, beside the time of the whole trip."""

    peer: str
    blocks: Blocks | None
    receiver: str | None
    seconds: float
    token_seconds: float


def taking_sessions(live: Sequence[PeerRecord]) -> list[Holder]:
    draining = draining_among(live)
    return [holder for holder in holders_of(live) if holder.name not in draining]


def single_losses(live: Sequence[PeerRecord], total: int) -> list[str]:
    """Each block's only holder, and the only peer that the others can dial."""
    holding: list[set[str]] = [set() for _ in range(total)]
    for holder in taking_sessions(live):
        for peers in holding[holder.span.blocks.start : holder.span.blocks.end]:
            peers.add(holder.peer)
    dialable = {record.peer for record in live if record.inbound}
    return list(dict.fromkeys(peer for peers in [*holding, dialable] if len(peers) == 1 for peer in peers))


def usable_context(holders: Sequence[Holder], total: int, context: int) -> int:
    """Of a large swarm only the roomiest spans count, since this runs on a peer's loop."""
    if len(holders) > _ALL_SPANS_UP_TO:
        holders = _roomiest(holders, total)
    return _longest_session(tuple(holders), total, context)


_longest_session = functools.lru_cache(maxsize=4)(longest_session)


def _roomiest(holders: Sequence[Holder], total: int) -> list[Holder]:
    def capacity(holder: Holder) -> float:
        span = holder.span
        share = span.cache_bytes / span.cache.size(span.blocks.count, span.max_length)
        return min(share, 1) * span.max_length

    ranked = sorted(holders, key=capacity, reverse=True)
    chosen: list[Holder] = []
    for block in range(total):
        here = [holder for holder in ranked if holder.span.blocks.start <= block < holder.span.blocks.end]
        chosen += here[:_ROOMIEST_PER_BLOCK]
    return list(dict.fromkeys(chosen))


def lacking_memory(live: Sequence[PeerRecord], context: int) -> int:
    """The smallest further machine with which the memory on offer holds the model; 0 if it does already."""
    offering = [record for record in live if not (record.intent.paused or record.intent.stopping)]
    devices = [device for record in offering if record.intent.offer for device in record.intent.offer.devices]
    if not 0 < len(devices) <= _MEMORY_RECKONED_UP_TO:
        return 0
    footprint = min((device.footprint for device in devices), key=lambda each: sum(each.block_bytes))
    return missing_memory(footprint, [device.memory for device in devices], least_tokens(context))


def slowest_stage(live: Sequence[PeerRecord], entry: str, total: int) -> Slowest | None:
    if not (stages := _stages_of_route(live, entry, total)):
        return None
    seconds, peer, blocks, receiver = max(stages, key=lambda stage: stage.seconds)
    return Slowest(peer, blocks, receiver, seconds, sum(stage.seconds for stage in stages))


def _stages_of_route(live: Sequence[PeerRecord], entry: str, total: int) -> list[Stage]:
    """The parts of the route that a short request would take now. Empty until all its blocks are timed."""
    records = {record.peer: record for record in live}
    forecaster = Forecaster(entry, total, Counter())
    forecaster.see(live, now=0)
    hops = plan_route(taking_sessions(live), total, 1, forecast=forecaster.forecast({}, 1, now=0)) or []
    stages = [
        Stage(load.seconds_per_block * hop.blocks.count, hop.holder.peer, hop.blocks)
        for hop in hops
        for load in records[hop.holder.peer].spans
        if load.span == hop.holder.span and load.seconds_per_block
    ]
    if len(stages) < len(hops):
        return []
    peers = [hop.holder.peer for hop in hops]
    for sender, receiver in zip([entry, *peers], [*peers, entry], strict=True):
        if trip := records[sender].round_trips.get(receiver) or records[receiver].round_trips.get(sender):
            stages.append(Stage(trip / 2, sender, receiver=receiver))
    return stages
