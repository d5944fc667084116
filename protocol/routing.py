"""Chooses the legs that take a session through every block."""

import bisect
import functools
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from peerd.protocol.contact import Contact
from peerd.protocol.model import Blocks
from peerd.protocol.records import PeerRecord, SpanInfo

# Costs, in legs. Each outweighs any likely sum of those below it.
AVOIDED = 1e6
_RECOMPUTED_BLOCK = 1e3
_OTHER_PRECISION = 1e2
BUSY = 1e1
RUNNING_LEG = 1e-3

# The cheapest way to a block may spend a small cache that later blocks need, so several ways are kept.
_ALTERNATIVES = 8


class Holder(NamedTuple):
    contact: Contact
    span: SpanInfo

    @property
    def peer(self) -> str:
        return self.contact.peer

    @property
    def name(self) -> tuple[str, str]:
        """Stays the same when the peer's addresses change."""
        return self.contact.peer, self.span.service


class Hop(NamedTuple):
    """A leg as planned."""

    holder: Holder
    blocks: Blocks


class _Partial(NamedTuple):
    """A route's first legs, and the cache that they leave on their holders."""

    cost: float
    hops: list[Hop]
    rooms: dict[int, int]  # by the holder's index


_cost = attrgetter("cost")


def holders_of(records: Iterable[PeerRecord]) -> list[Holder]:
    return [Holder(record.contact, load.span) for record in records for load in record.spans]


def draining_among(records: Iterable[PeerRecord]) -> set[tuple[str, str]]:
    """The names of the holders that want their sessions to leave."""
    return {
        (record.peer, load.span.service)
        for record in records
        for load in record.spans
        if load.draining or record.intent.stopping
    }


def missing_blocks(spans: Iterable[Blocks], total: int) -> list[Blocks]:
    missing, covered = [], 0
    for span in [*sorted(spans), Blocks(total, total)]:
        if span.start > covered:
            missing.append(Blocks(covered, span.start))
        covered = max(covered, span.end)
    return missing


def overlap(first: Blocks, second: Blocks) -> bool:
    return first.start < second.end and second.start < first.end


def plan_route(
    holders: Sequence[Holder],
    total: int,
    tokens: int,
    previous: Sequence[Hop] = (),
    penalties: Mapping[str, float] | None = None,
) -> list[Hop] | None:
    """The cheapest route with room for `tokens`, or None.

    Legs of the `previous` route keep their boundaries where they can, and so their caches.
    `penalties` are the extra costs of a leg on some peers.
    """
    penalties = penalties or {}
    holders = sorted(
        (h for h in holders if h.span.max_length >= tokens), key=lambda h: (h.peer, h.span.service)
    )
    boundaries = {hop.blocks.end for hop in previous}
    for holder in holders:
        blocks, cache = holder.span.blocks, holder.span.cache_bytes
        boundaries |= {blocks.start, blocks.end - _fitting(holder, blocks.count, tokens, cache)}
    best: dict[int, dict[frozenset[tuple[int, int]], _Partial]] = {0: {frozenset(): _Partial(0, [], {})}}
    for start in range(total):
        here = [index for index, h in enumerate(holders) if h.span.blocks.start <= start < h.span.blocks.end]
        for cost, route, rooms in sorted(best.pop(start, {}).values(), key=_cost)[:_ALTERNATIVES]:
            for index in here:
                holder = holders[index]
                room = rooms.get(index, holder.span.cache_bytes)
                reach = start + _fitting(holder, holder.span.blocks.end - start, tokens, room)
                for end in (end for end in range(start + 1, reach + 1) if end in boundaries or end == reach):
                    hop = Hop(holder, Blocks(start, end))
                    through = cost + 1 + penalties.get(holder.peer, 0) + _change_cost(hop, previous)
                    left = rooms | {index: room - holder.span.cache.size(end - start, tokens)}
                    rivals, shortages = best.setdefault(end, {}), _shortages(holders, left, end, tokens)
                    if shortages not in rivals or through < rivals[shortages].cost:
                        rivals[shortages] = _Partial(through, [*route, hop], left)
    return min(best[total].values(), key=_cost).hops if total in best else None


def _fitting(holder: Holder, blocks: int, tokens: int, room: int) -> int:
    """How many of `blocks` one leg can run in `room` bytes."""
    size = holder.span.cache.size
    if size(blocks, tokens) <= room:
        return blocks
    return bisect.bisect_right(range(1, blocks), room, key=lambda count: size(count, tokens))


def _shortages(
    holders: Sequence[Holder], rooms: dict[int, int], start: int, tokens: int
) -> frozenset[tuple[int, int]]:
    """The `rooms` too small for their holder's blocks from `start`. Only these set two ways there apart."""
    return frozenset(
        (index, room)
        for index, room in rooms.items()
        if (blocks := holders[index].span.blocks.end - start) > 0
        and room < holders[index].span.cache.size(blocks, tokens)
    )


def _change_cost(hop: Hop, previous: Sequence[Hop]) -> float:
    if not previous or hop in previous:
        return 0
    replaced = (old for old in previous if overlap(old.blocks, hop.blocks))
    differs = any(old.holder.span.precision != hop.holder.span.precision for old in replaced)
    return hop.blocks.count * _RECOMPUTED_BLOCK + differs * _OTHER_PRECISION


def longest_session(holders: Sequence[Holder], total: int, at_most: int) -> int:
    """The most tokens, up to `at_most`, that some route of an idle swarm has room for."""
    if plan_route(holders, total, at_most):
        return at_most
    return min(at_most, _capacity(tuple(holders), total))


@functools.lru_cache(maxsize=4)  # it takes a dozen plans, and changes only with the swarm
def _capacity(holders: tuple[Holder, ...], total: int) -> int:
    lengths = range(1, 1 + max((holder.span.max_length for holder in holders), default=0))
    return bisect.bisect_left(lengths, True, key=lambda n: plan_route(holders, total, n) is None)


def machines_of(hops: Sequence[Hop]) -> int:
    """Spans on one device of one host share it, so they gain nothing by working at once."""
    holders = (hop.holder for hop in hops)
    return len({(c.addresses[0].host if c.addresses else c.peer, span.device) for c, span in holders})


def upstream_precision(hops: Sequence[Hop]) -> str:
    """Names the arithmetic of these legs in a way that does not depend on where they are split."""
    runs: list[tuple[str, int]] = []
    for hop in hops:
        if runs and runs[-1][0] == hop.holder.span.precision:
            runs.pop()
        runs.append((hop.holder.span.precision, hop.blocks.end))
    return " ".join(f"{precision}<{end}" for precision, end in runs)
