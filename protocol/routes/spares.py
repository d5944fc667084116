"""Which idle spans follow a route, so that each leg's replacement already holds the session's prefix."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import NamedTuple

from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import (
    Holder,
    HolderName,
    Hop,
    machine_of,
    missing_blocks,
    overlap,
    upstream_precision,
)

Device = tuple[str, str]  # a host, and one of its devices


class Spare(NamedTuple):
    """A leg of the route that would follow the loss of one of today's."""

    hop: Hop
    upstream: str
    source: Hop | None  # the leg or the spare whose outputs it reads
    successor: bool  # that leg is draining, so this work is due in any case


class Prospects(NamedTuple):
    """What an entry knows of the spans that one call could use."""

    holders: Sequence[Holder]  # neither draining nor avoided
    newer: Container[str]  # the peers that know of spares
    leaving: Container[HolderName]
    busy: Container[Device]
    warm: Mapping[Hop, int]  # how many of the session's tokens each should hold
    pace: Mapping[HolderName, float]
    apart: Callable[[str, str], bool]  # whether two peers cannot reach each other


def busy_devices(records: Sequence[PeerRecord], own_legs: Mapping[str, int]) -> set[Device]:
    return {
        machine_of(Holder(record.contact, load.span))
        for record in records
        for load in record.spans
        if load.legs or (own_legs.get(record.peer) and len(record.spans) == 1)
    }


def choose_spares(route: Sequence[Hop], room: int, prospects: Prospects) -> list[Spare]:
    """Each leg's blocks, from its first on, in as few pieces as may be. A source comes before its reader."""
    spares: list[Spare] = []
    promised: Counter[HolderName] = Counter()
    running = {machine_of(hop.holder) for hop in route}
    leaving_first = sorted(range(len(route)), key=lambda at: route[at].holder.name not in prospects.leaving)
    for index in leaving_first:
        leg, before, start = route[index], list(route[:index]), route[index].blocks.start
        successor = leg.holder.name in prospects.leaving
        idle = [
            holder
            for holder in _replacements(leg, prospects.holders, route[-1].blocks.end)
            if holder.peer in prospects.newer
            and holder.span.max_length >= room
            and (successor or not (machine_of(holder) in running or machine_of(holder) in prospects.busy))
        ]
        while start < leg.blocks.end:
            source = before[-1] if before else None
            hops = [
                hop
                for holder in idle
                if holder.span.blocks.start <= start < holder.span.blocks.end
                for hop in [Hop(holder, Blocks(start, min(holder.span.blocks.end, leg.blocks.end)))]
                if _can_read(holder, source, prospects)
                and promised[holder.name] + _size(hop, room) <= holder.span.cache_bytes
            ]
            if not hops:
                break
            hop = max(hops, key=lambda hop: _worth(hop, prospects))
            spares.append(Spare(hop, upstream_precision(before), source, successor))
            promised[hop.holder.name] += _size(hop, room)
            before.append(hop)
            start = hop.blocks.end
    return spares


def _replacements(leg: Hop, holders: Sequence[Holder], total: int) -> list[Holder]:
    """After another precision all later legs would compute anew, so only the last leg may change it."""
    others = [holder for holder in holders if holder.peer != leg.holder.peer]
    alike = [holder for holder in others if holder.span.precision == leg.holder.span.precision]
    for choice in [alike, others] if leg.blocks.end == total else [alike]:
        gaps = missing_blocks((holder.span.blocks for holder in choice), total)
        if not any(overlap(gap, leg.blocks) for gap in gaps):
            return choice
    return []


def _can_read(holder: Holder, source: Hop | None, prospects: Prospects) -> bool:
    if source is None:
        return True
    return source.holder.peer in prospects.newer and not prospects.apart(source.holder.peer, holder.peer)


def _size(hop: Hop, room: int) -> int:
    return hop.holder.span.cache.size(hop.blocks.count, room)


def _worth(hop: Hop, prospects: Prospects) -> tuple[int, int, float, HolderName]:
    name = hop.holder.name
    return prospects.warm.get(hop, 0), hop.blocks.end, -prospects.pace.get(name, 0), name


def with_spares(
    cached: Mapping[Hop, int], warmed: Mapping[Hop, int], available: Collection[HolderName]
) -> dict[Hop, int]:
    """A spare's prefix counts only once its leg is out of reach, or a chat would drift to slower spares."""
    legs = [(hop.blocks, length) for hop, length in cached.items() if hop.holder.name in available]
    return dict(cached) | {
        hop: length
        for hop, length in warmed.items()
        if not any(held >= length and blocks.covers(hop.blocks) for blocks, held in legs)
    }
