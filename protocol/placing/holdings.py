"""Peers as placement sees them: what each holds, what it could hold, and how fast it is."""

import functools
import itertools
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from peerd.protocol.membership.records import Offer, PeerRecord
from peerd.protocol.model import Blocks, CacheShape, Footprint
from peerd.protocol.placing.placement import LEAST_CACHE_TOKENS, spans_in

_LAN_HOP_SECONDS = 0.001
_UNMEASURED_BLOCK_SECONDS = 0.01


class Window(NamedTuple):
    """A span, and the most of its blocks that its cache lets a session of some length run."""

    start: int
    end: int
    limit: int

    @property
    def blocks(self) -> Blocks:
        return Blocks(self.start, self.end)

    @property
    def mask(self) -> int:
        return (1 << self.end) - (1 << self.start)


NOTHING = Window(0, 0, 0)


class Holding(NamedTuple):
    blocks: Blocks
    max_length: int
    caches: tuple[tuple[int, CacheShape, int], ...]  # for each span: its blocks, their shape, its bytes

    def window(self, tokens: int) -> Window:
        limit = self.blocks.count if tokens <= self.max_length else 0
        for count, shape, budget in self.caches:
            if shape.size(count, tokens) > budget:
                limit = min(limit, _blocks_cached(shape, tokens, budget, count))
        return Window(self.blocks.start, self.blocks.end, limit)


@functools.lru_cache(maxsize=1024)
def _blocks_cached(shape: CacheShape, tokens: int, budget: int, most: int) -> int:
    return bisect_left(range(1, most + 1), True, key=lambda count: shape.size(count, tokens) > budget)


@functools.lru_cache(maxsize=64)
def _cache_line(shape: CacheShape, tokens: int, total: int) -> tuple[int, int]:
    """The bytes for a span and for each of its blocks, which together are enough for any span."""
    each = (shape.size(total, tokens) - shape.size(0, tokens)) // total
    return max(shape.size(count, tokens) - count * each for count in range(total + 1)), each


@dataclass(frozen=True, eq=False)
class Member:
    peer: str
    holding: Holding | None  # what it claims, else what it serves
    offer: Offer | None  # None if it cannot move
    reads: "BytesRead"
    pace: float  # seconds for each unit of `reads`
    hop: float

    def window(self, tokens: int) -> Window:
        return self.holding.window(tokens) if self.holding else NOTHING

    def seconds(self, start: int, end: int) -> float:
        """What a leg adds to each token."""
        return self.hop + (self.reads.before[end] - self.reads.before[start]) * self.pace

    def moved_to(self, blocks: Blocks) -> "Member":
        holding = _once_loaded(blocks, self.offer) if self.offer else self.holding
        return _member(self.peer, holding, self.offer, self.reads, self.pace, self.hop)

    def has_on_disk(self, blocks: Blocks) -> bool:
        return self.offer is not None and any(run.covers(blocks) for run in self.offer.on_disk)


class BytesRead:
    """The bytes that a token reads before each boundary. Peers with equal footprints share one."""

    def __init__(self, block_bytes: Sequence[int], head_bytes: int) -> None:
        self.before = [0, *itertools.accumulate(block_bytes)]
        self.block = self.before[-1] / len(block_bytes)
        self.before[-1] += head_bytes


_bytes_read = functools.lru_cache(maxsize=64)(BytesRead)


# Equal members are one object, so that a swarm is recognised by identity and a change of load costs little.
_member = functools.lru_cache(maxsize=2048)(Member)


class _Same:
    """A record as a cache's key. Records are frozen, but hold a dict."""

    def __init__(self, record: PeerRecord) -> None:
        self.record = record

    def __hash__(self) -> int:
        return id(self.record)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.record is self.record


def member_of(record: PeerRecord, total: int, heed_claim: bool, wire_1: bool = False) -> Member | None:
    """None for a peer that holds and offers nothing. With `wire_1`, as such a peer reckons."""
    return _member_of(_Same(record), total, heed_claim, wire_1)


def _without_later_sizes(record: PeerRecord) -> PeerRecord:
    """A peer of wire 1 counts every expert as read, and every block's cache as the largest."""
    spans = tuple(
        replace(load, span=replace(load.span, cache=replace(load.span.cache, terms=())))
        for load in record.spans
    )
    if offer := record.intent.offer:
        devices = []
        for device in offer.devices:
            sizes = replace(device.footprint, read_bytes=0, cache=replace(device.footprint.cache, terms=()))
            devices.append(replace(device, footprint=sizes))
        offer = replace(offer, devices=tuple(devices))
    return replace(record, spans=spans, intent=replace(record.intent, offer=offer))


def _served_by(record: PeerRecord, total: int) -> Holding | None:
    spans = sorted((load.span for load in record.spans if not load.draining), key=lambda span: span.blocks)
    if not spans or any(a.blocks.end != b.blocks.start for a, b in itertools.pairwise(spans)):
        return None
    blocks = Blocks(spans[0].blocks.start, spans[-1].blocks.end)
    caches = tuple([(span.blocks.count, span.cache, span.cache_bytes) for span in spans])
    return Holding(blocks, spans[0].max_length, caches) if blocks.start < blocks.end <= total else None


@functools.lru_cache(maxsize=2048)
def _member_of(same: _Same, total: int, heed_claim: bool, wire_1: bool) -> Member | None:
    record = _without_later_sizes(same.record) if wire_1 else same.record
    offer, claim = record.intent.offer, record.intent.claim
    if record.leaving or record.intent.paused or record.intent.stopping:
        return None
    if offer and any(len(device.footprint.block_bytes) != total for device in offer.devices):
        offer = None
    if offer and claim and heed_claim and Blocks(0, total).covers(claim.blocks):
        holding: Holding | None = _once_loaded(claim.blocks, offer)
    else:
        holding = _served_by(record, total)
        if not holding and not (offer and offer.movable and (claim or not record.spans)):
            return None
    trips = record.round_trips.values()
    hop = max(_LAN_HOP_SECONDS, round(statistics.median(trips) / 2, 3)) if trips else _LAN_HOP_SECONDS
    if not offer:
        pace = record.spans[0].seconds_per_block or _UNMEASURED_BLOCK_SECONDS
        return _member(record.peer, holding, None, _bytes_read((1,) * total, 0), pace, hop)
    reads, pace = _speed_of(offer)
    return _member(record.peer, holding, offer if offer.movable else None, reads, pace, hop)


@functools.lru_cache(maxsize=1024)
def _speed_of(offer: Offer) -> tuple[BytesRead, float]:
    sizes, shares = offer.devices[0].footprint, [device.memory + 1 for device in offer.devices]
    pace = statistics.fmean([1 / device.bytes_per_second for device in offer.devices], shares)
    return _bytes_read(sizes.block_reads, sizes.head_bytes), pace


@functools.lru_cache(maxsize=1024)
def _once_loaded(blocks: Blocks, offer: Offer) -> Holding:
    spans = ((offer.devices[index], span) for index, span in spans_in(blocks, offer).items())
    caches = tuple(
        (span.count, device.footprint.cache, offer.cache or device.memory - device.footprint.weights(span))
        for device, span in spans
    )
    return Holding(blocks, offer.max_length, caches)


def uncovered_end(windows: Iterable[Window], total: int) -> int:
    """The end of the last blocks that no route can run; 0 if a route runs them all."""
    whole, partial = 0, []
    for window in windows:
        if window.limit >= window.end - window.start:
            whole |= window.mask
        elif window.limit:
            partial.append(window)
    end = total
    while end := (~whole & ((1 << end) - 1)).bit_length():
        if not (window := max((w for w in partial if w.start < end <= w.end), default=NOTHING)).limit:
            break
        partial.remove(window)
        end = max(window.start, end - window.limit)
    return end


def covered_context(holdings: Sequence[Holding], total: int, at_most: int) -> int:
    """The longest session that these positions cover. Unlike `status`, it can judge spans not yet loaded."""

    def too_long(tokens: int) -> bool:
        return uncovered_end((holding.window(tokens) for holding in holdings), total) > 0

    return bisect_left(range(1, at_most), True, key=too_long) if too_long(at_most) else at_most


class Reach:
    """The spans that an offer can hold with cache for `tokens` in every block."""

    def __init__(self, offer: Offer | None, tokens: int, total: int) -> None:
        self._total, self._devices = total, []
        self.runs = offer.on_disk if offer and offer.only_on_disk else None
        if not offer or tokens > offer.max_length:
            return
        reserved = 0 if offer.cache else max(tokens, min(offer.max_length, LEAST_CACHE_TOKENS))
        for device in reversed(offer.devices):
            shape = device.footprint.cache
            memory = device.memory - (offer.cache or _cache_line(shape, reserved, total)[0])
            most = _blocks_cached(shape, tokens, offer.cache, total) if offer.cache else total
            self._devices.append((device.footprint, _bytes_before(device.footprint, reserved), memory, most))

    def start(self, end: int) -> int:
        """The lowest start of a span that ends at `end`; `end` itself if none fits."""
        lowest = 0
        if self.runs is not None:
            lowest = min((run.start for run in self.runs if run.start < end <= run.end), default=end)
        for sizes, before, memory, most in self._devices:
            last = end == self._total
            excess = before[end] + last * sizes.head_bytes - memory
            fits_from_zero = excess + sizes.embedding_bytes - last * sizes.shared_bytes <= 0
            start = 0 if fits_from_zero else bisect_left(before, excess, 1)
            end = min(end, max(start, lowest, end - most))
        return end

    def window(self, end: int) -> Window:
        """The widest span that ends at `end`, or later if it starts the model and has room to spare."""
        start = self.start(end)
        end = max(end, self._end_from_zero) if start == 0 else end
        return Window(start, end, end - start)

    @functools.cached_property
    def _end_from_zero(self) -> int:
        return bisect_left(range(1, self._total + 1), True, key=lambda end: self.start(end) > 0)

    @functools.cached_property
    def windows(self) -> list[Window]:
        return sorted({window for end in range(1, self._total + 1) if (window := self.window(end)).limit})

    @functools.cached_property
    def widest(self) -> int:
        return max((window.limit for window in self.windows), default=0)


reach_of = functools.lru_cache(maxsize=1024)(Reach)


@functools.lru_cache(maxsize=64)
def _bytes_before(sizes: Footprint, tokens: int) -> list[int]:
    _, cache = _cache_line(sizes.cache, tokens, len(sizes.block_bytes))
    return [0, *itertools.accumulate(weights + cache for weights in sizes.block_bytes)]
