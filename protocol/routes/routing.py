"""Chooses the legs that take a session through every block."""

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import PeerRecord, SpanInfo
from peerd.protocol.model import Blocks

# Costs, in seconds per token. Each outweighs any likely sum of those below it.
AVOIDED = 1e10
_RECOMPUTED_BLOCK = 1e7
_OTHER_PRECISION_BLOCK = 1e4
BUSY = 1e2
_SAVING_LIMIT = 1e1

# The cheapest way to a block may spend a small cache that later blocks need, or end far from the next
# peer, so several ways are kept: some that differ in the first respect, and a few of each in the second.
_ALTERNATIVES = 8
_NEIGHBOURS = 3
_SHORTLIST = 5  # holders of each block that are considered first

HolderName = tuple[str, str]
_Shortages = frozenset[tuple[int, int]]  # the cache left on holders that lack it for their later blocks


class Holder(NamedTuple):
    contact: Contact
    span: SpanInfo

    @property
    def peer(self) -> str:
        return self.contact.peer

    @property
    def name(self) -> HolderName:
        """Stays the same when the peer's addresses change."""
        return self.contact.peer, self.span.service


class Hop(NamedTuple):
    """A leg as planned."""

    holder: Holder
    blocks: Blocks


class Forecast(NamedTuple):
    """The seconds that one token is expected to take."""

    block: Mapping[HolderName, float]
    unknown_block: float
    head_blocks: float  # the output head, in blocks
    link: Callable[[str | None, str | None], float]  # from a peer to a peer; None is the entry
    savings: Mapping[Hop, float]  # of legs that hold some of the prompt


_FEWEST_LEGS = Forecast({}, 0, 0, lambda _, receiver: receiver is not None, {})


def holders_of(records: Iterable[PeerRecord]) -> list[Holder]:
    return [Holder(record.contact, load.span) for record in records for load in record.spans]


def draining_among(records: Iterable[PeerRecord]) -> set[HolderName]:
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
    forecast: Forecast = _FEWEST_LEGS,
) -> list[Hop] | None:
    """The cheapest route with room for `tokens`, or None.

    Legs of the `previous` route keep their boundaries where they can, and so their caches.
    `penalties` are the extra costs of a leg on some peers.
    """
    penalties = penalties or {}
    usable = sorted((h for h in holders if h.span.max_length >= tokens), key=lambda holder: holder.name)
    likely = _shortlist(usable, total, tokens, previous, penalties, forecast)
    route = _Sweep(likely, total, tokens, previous, penalties, forecast).run()
    if len(likely) < len(usable) and (route is None or any(penalties.get(hop.holder.peer) for hop in route)):
        return _Sweep(usable, total, tokens, previous, penalties, forecast).run() or route
    return route


def _shortlist(
    holders: Sequence[Holder],
    total: int,
    tokens: int,
    previous: Sequence[Hop],
    penalties: Mapping[str, float],
    forecast: Forecast,
) -> list[Holder]:
    """The holders that have some of the session cached, and the best few for each block."""
    warm = {hop.holder.name for hop in (*previous, *forecast.savings)}
    precisions = {hop.holder.span.precision for hop in previous}
    ranked = []
    for holder in holders:
        name, span = holder.name, holder.span
        if fitting := blocks_fitting(holder, span.blocks.count, tokens, span.cache_bytes):
            pace = forecast.block.get(name, forecast.unknown_block) + forecast.link(None, name[0]) / fitting
            rank = penalties.get(name[0], 0), span.precision not in precisions, pace
            ranked.append((rank, holder, fitting / span.blocks.count, name in warm))
    chosen, cover = [], [0.0] * total
    for _, holder, share, is_warm in sorted(ranked, key=_cost):
        blocks = slice(holder.span.blocks.start, holder.span.blocks.end)
        if is_warm or min(cover[blocks]) < _SHORTLIST:
            cover[blocks] = [count + share for count in cover[blocks]]
            chosen.append(holder)
    return chosen


class _Way(NamedTuple):
    """A route's first legs, as a chain from the last of them."""

    cost: float
    peer: str | None
    rooms: dict[int, int]  # the cache left on the holders that it uses, by their index
    shortages: _Shortages
    hop: Hop | None = None
    before: "_Way | None" = None


# A leg that has begun: its cost less that of the holder's blocks before it, its start, its furthest end,
# and the way to it.
_Begun = tuple[float, int, int, _Way]
# A leg that can end here: the cost so far, its holder's index, its start, and the way to it.
_Arrival = tuple[float, int, int, _Way]
_cost = itemgetter(0)


class _Sweep:
    """Goes once through the blocks. At each boundary the best legs that can end there lead on to new ones."""

    def __init__(
        self,
        holders: Sequence[Holder],
        total: int,
        tokens: int,
        previous: Sequence[Hop],
        penalties: Mapping[str, float],
        forecast: Forecast,
    ) -> None:
        self._holders, self._total, self._tokens, self._forecast = holders, total, tokens, forecast
        self._peers = [holder.peer for holder in holders]
        self._penalties = [penalties.get(peer, 0) for peer in self._peers]
        self._paces = [forecast.block.get(holder.name, forecast.unknown_block) for holder in holders]
        changes = {p: _change_costs(p, previous, total) for p in {h.span.precision for h in holders}}
        self._changes = [changes[holder.span.precision] for holder in holders]
        self._boundaries = {0, total}
        self._here: list[list[int]] = [[] for _ in range(total)]
        self._fits = []  # how many blocks each has cache for
        for index, (_, span) in enumerate(holders):
            blocks = span.blocks
            fitting = blocks_fitting(holders[index], blocks.count, tokens, span.cache_bytes)
            self._boundaries |= {blocks.start, blocks.end - fitting, blocks.end}
            self._fits.append(fitting)
            for block in range(blocks.start, blocks.end):
                self._here[block].append(index)
        self._begun: list[dict[tuple[_Shortages, int], _Begun]] = [{} for _ in holders]
        self._arrivals: dict[int, list[_Arrival]] = {}
        self._warm: dict[int, list[tuple[int, int, float]]] = {}  # by start: holder, end and cost
        for hop in dict.fromkeys([*previous, *forecast.savings]):
            blocks = hop.blocks
            index = next((i for i in self._here[blocks.start] if holders[i].name == hop.holder.name), -1)
            if index >= 0 and holders[index].span.blocks.covers(blocks):
                change = self._changes[index][blocks.end] - self._changes[index][blocks.start]
                cost = blocks.count * self._paces[index] + (0 if hop in previous else change)
                saving = min(forecast.savings.get(hop, 0), _SAVING_LIMIT * blocks.count / total)
                self._warm.setdefault(blocks.start, []).append((index, blocks.end, cost - saving))
                self._boundaries |= {blocks.start, blocks.end}

    def run(self) -> list[Hop] | None:
        self._begin(0, [_Way(0, None, {}, frozenset())])
        for block in range(1, self._total):
            if block in self._boundaries and (ways := self._best(self._arrive(block), block)):
                self._begin(block, ways)
        link, head = self._forecast.link, self._forecast.head_blocks
        rings = [
            (cost + head * self._paces[index] + link(self._peers[index], None), index, start, way)
            for cost, index, start, way in self._arrive(self._total)
        ]
        if not rings:
            return None
        _, index, start, last = min(rings, key=_cost)
        hops = [Hop(self._holders[index], Blocks(start, self._total))]
        while last.hop and last.before:
            hops.append(last.hop)
            last = last.before
        return hops[::-1]

    def _begin(self, start: int, ways: list[_Way]) -> None:
        link = self._forecast.link
        for index in self._here[start]:
            begun, peer = self._begun[index], self._peers[index]
            offset = self._penalties[index] - start * self._paces[index] - self._changes[index][start]
            for way in ways:
                reach = self._reach(index, start, way)
                rival = begun.get(key := (way.shortages, reach))
                if reach == start or (rival and rival[0] <= way.cost + offset):
                    continue
                cost = way.cost + offset + link(way.peer, peer)
                if rival is None or cost < rival[0]:
                    begun[key] = cost, start, reach, way
                    self._boundaries.add(reach)
        for index, end, cost in self._warm.get(start, ()):
            self._arrivals.setdefault(end, []).extend(
                (
                    way.cost + link(way.peer, self._peers[index]) + self._penalties[index] + cost,
                    index,
                    start,
                    way,
                )
                for way in ways
                if end <= self._reach(index, start, way)
            )

    def _arrive(self, end: int) -> list[_Arrival]:
        arrivals = self._arrivals.pop(end, [])
        for index in self._here[end - 1]:
            so_far = end * self._paces[index] + self._changes[index][end]
            for cost, start, reach, way in self._begun[index].values():
                if end <= reach:
                    arrivals.append((cost + so_far, index, start, way))
        return arrivals

    def _best(self, arrivals: list[_Arrival], end: int) -> list[_Way]:
        ways = []
        kept: dict[_Shortages, set[str]] = {}
        for cost, index, start, way in sorted(arrivals, key=_cost)[: _ALTERNATIVES * _NEIGHBOURS]:
            holder, peer = self._holders[index], self._peers[index]
            room = way.rooms.get(index, holder.span.cache_bytes)
            rooms = way.rooms | {index: room - holder.span.cache.size(end - start, self._tokens)}
            shortages = self._shortages(rooms, end)
            if shortages not in kept and len(kept) == _ALTERNATIVES:
                break
            peers = kept.setdefault(shortages, set())
            if len(peers) < _NEIGHBOURS and peer not in peers:
                peers.add(peer)
                ways.append(_Way(cost, peer, rooms, shortages, Hop(holder, Blocks(start, end)), way))
        return ways

    def _reach(self, index: int, start: int, way: _Way) -> int:
        holder = self._holders[index]
        if index not in way.rooms:
            return min(holder.span.blocks.end, start + self._fits[index])
        return start + blocks_fitting(holder, holder.span.blocks.end - start, self._tokens, way.rooms[index])

    def _shortages(self, rooms: dict[int, int], start: int) -> _Shortages:
        return frozenset(
            (index, room)
            for index, room in rooms.items()
            if (span := self._holders[index].span).blocks.end > start
            and room < span.cache.size(span.blocks.end - start, self._tokens)
        )


def blocks_fitting(holder: Holder, blocks: int, tokens: int, room: int) -> int:
    """How many of `blocks` one leg can run in `room` bytes."""
    size = holder.span.cache.size
    if size(blocks, tokens) <= room:
        return blocks
    return bisect.bisect_right(range(1, blocks), room, key=lambda count: size(count, tokens))


def _change_costs(precision: str, previous: Sequence[Hop], total: int) -> list[float]:
    """What it costs to compute anew, in `precision`, all blocks before each."""
    costs = [_RECOMPUTED_BLOCK if previous else 0.0] * total
    for holder, blocks in previous:
        if holder.span.precision != precision:
            costs[blocks.start : blocks.end] = [_RECOMPUTED_BLOCK + _OTHER_PRECISION_BLOCK] * blocks.count
    return list(accumulate(costs, initial=0.0))


def longest_session(holders: Sequence[Holder], total: int, at_most: int) -> int:
    """The most tokens, up to `at_most`, that some route of an idle swarm has room for."""
    return _longest_session(tuple(holders), total, at_most)


@functools.lru_cache(
    maxsize=16
)  # requests without a token limit all ask the same, and it takes a dozen plans
def _longest_session(holders: tuple[Holder, ...], total: int, at_most: int) -> int:
    if plan_route(holders, total, at_most):
        return at_most
    return bisect.bisect_left(range(1, at_most), True, key=lambda n: plan_route(holders, total, n) is None)


def machine_of(holder: Holder) -> tuple[str, str]:
    """Spans on one device of one host share it, so they gain nothing by working at once."""
    contact = holder.contact
    return contact.addresses[0].host if contact.addresses else contact.peer, holder.span.device


def machines_of(hops: Sequence[Hop]) -> int:
    return len({machine_of(hop.holder) for hop in hops})


def upstream_precision(hops: Sequence[Hop]) -> str:
    """Names the arithmetic of these legs in a way that does not depend on where they are split."""
    runs: list[tuple[str, int]] = []
    for hop in hops:
        if runs and runs[-1][0] == hop.holder.span.precision:
            runs.pop()
        runs.append((hop.holder.span.precision, hop.blocks.end))
    return " ".join(f"{precision}<{end}" for precision, end in runs)
