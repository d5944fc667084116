"""Chooses the legs that take a session through every block."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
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


class Holder(NamedTuple):
    contact: Contact
    span: SpanInfo

    @property
    def peer(self) -> str:
        return self.contact.peer


class Hop(NamedTuple):
    """A leg as planned."""

    holder: Holder
    blocks: Blocks


def holders_of(records: Iterable[PeerRecord]) -> list[Holder]:
    return [Holder(record.contact, load.span) for record in records for load in record.spans]


def missing_blocks(spans: Iterable[Blocks], total: int) -> list[Blocks]:
    missing, covered = [], 0
    for span in [*sorted(spans), Blocks(total, total)]:
        if span.start > covered:
            missing.append(Blocks(covered, span.start))
        covered = max(covered, span.end)
    return missing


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
    boundaries = {h.span.blocks.start for h in holders} | {hop.blocks.end for hop in previous}
    best: dict[int, tuple[float, list[Hop]]] = {0: (0.0, [])}
    for start in range(total):
        if start not in best:
            continue
        cost, route = best[start]
        for holder in holders:
            reach = _reach(holder, start, tokens, route)
            for end in sorted(end for end in boundaries | {reach} if start < end <= reach):
                hop = Hop(holder, Blocks(start, end))
                through = cost + 1 + penalties.get(holder.peer, 0) + _change_cost(hop, previous)
                if end not in best or through < best[end][0]:
                    best[end] = (through, [*route, hop])
    return best[total][1] if total in best else None


def _reach(holder: Holder, start: int, tokens: int, route: Sequence[Hop]) -> int:
    """How far a leg from `start` can go, in the cache that earlier legs of the route leave it."""
    span = holder.span
    if not span.blocks.start <= start < span.blocks.end:
        return start
    room = span.cache_bytes - sum(
        span.cache.size(h.blocks.count, tokens) for h in route if h.holder == holder
    )
    counts = range(1, span.blocks.end - start + 1)
    return start + bisect.bisect_right(counts, room, key=lambda count: span.cache.size(count, tokens))


def _change_cost(hop: Hop, previous: Sequence[Hop]) -> float:
    if not previous or hop in previous:
        return 0
    replaced = (
        old for old in previous if old.blocks.start < hop.blocks.end and hop.blocks.start < old.blocks.end
    )
    differs = any(old.holder.span.precision != hop.holder.span.precision for old in replaced)
    return hop.blocks.count * _RECOMPUTED_BLOCK + differs * _OTHER_PRECISION


def longest_session(holders: Sequence[Holder], total: int, at_most: int) -> int:
    """The most tokens, up to `at_most`, that some route of an idle swarm has room for."""
    if plan_route(holders, total, at_most):
        return at_most
    return bisect.bisect_left(range(1, at_most), True, key=lambda n: plan_route(holders, total, n) is None)


def upstream_precision(hops: Sequence[Hop]) -> str:
    """Names the arithmetic of these legs in a way that does not depend on where they are split."""
    runs: list[tuple[str, int]] = []
    for hop in hops:
        if runs and runs[-1][0] == hop.holder.span.precision:
            runs.pop()
        runs.append((hop.holder.span.precision, hop.blocks.end))
    return " ".join(f"{precision}<{end}" for precision, end in runs)
