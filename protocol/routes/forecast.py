"""Predicts what a token will cost on each span and each link, from what an entry has heard."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from peerd.protocol import limits
from peerd.protocol.membership.records import PeerRecord, SpanLoad
from peerd.protocol.routes.pipeline import BlockCost, Pipeline, ReadingForecast
from peerd.protocol.routes.routing import Forecast, Holder, HolderName, Hop, machine_of, machines_of

_UNKNOWN_BLOCK_SECONDS = 1e-3
_UNKNOWN_ROUND_TRIP = 1e-3
_LEG_SECONDS = 2e-4  # to encode, queue and decode a step
_DOUBT = 1.1  # a guess has to beat a measurement by this much
_SPEED_SECONDS = 300  # a measurement that has not changed for so long may be of a passing trouble
_RECORD_SECONDS = 30  # how old a record's load may be on arrival
_HEARD_SECONDS = 5  # for how long a leg's word on its span's load is fresher than the record
_READING_SHARE = 0.2  # a prompt's token costs this much of a generated one
_TRIP_BYTES = 100_000  # a link is presumed to carry this much in a round trip, as nearer ones are wider
_LINK_SUSPICION = 1.3  # a prompt that takes this much longer than its legs explain was held up by the links


class Distances:
    """The seconds that a step takes from one peer to another, on a route of `entry`."""

    def __init__(self, records: Sequence[PeerRecord], entry: str) -> None:
        self._entry = entry
        self._hidden = {record.peer for record in records if not record.inbound}
        self._trips = {record.peer: dict(record.round_trips) for record in records}
        for record in records:
            for other, seconds in record.round_trips.items():
                if other in self._trips:
                    self._trips[other].setdefault(record.peer, seconds)
        usual = {peer: statistics.median_low(trips.values()) for peer, trips in self._trips.items() if trips}
        unknown = max(usual.values(), default=_UNKNOWN_ROUND_TRIP)
        self._usual = dict.fromkeys(self._trips, unknown) | usual

    def __call__(self, sender: str | None, receiver: str | None) -> float:
        sender, receiver = sender or self._entry, receiver or self._entry
        if sender == receiver:
            return _LEG_SECONDS
        if sender in self._hidden and receiver in self._hidden and self._entry not in (sender, receiver):
            return self(sender, None) + self(None, receiver)
        try:
            trip = self._trips[sender].get(receiver)
            return (
                _LEG_SECONDS + (max(self._usual[sender], self._usual[receiver]) if trip is None else trip) / 2
            )
        except KeyError:  # it has only just joined or left
            return _LEG_SECONDS + _UNKNOWN_ROUND_TRIP / 2


@dataclass
class _Sighting:
    offered: float | None = None  # seconds for a block, going by the peer's memory bandwidth
    measured: float | None = None
    measured_at: float = 0
    reading: float | None = None
    reading_at: float = 0
    sequence: int = -1  # of the last record heeded
    recorded_legs: int = 0  # of other entries, by that record
    heard_legs: int = 0  # and by the last leg to open
    heard_until: float = 0


class Forecaster:
    """One entry's knowledge. `own_legs` counts its running legs by peer; all times are on its clock."""

    def __init__(self, entry: str, blocks: int, own_legs: Counter[str]) -> None:
        self._entry = entry
        self._blocks = blocks
        self._own_legs = own_legs
        self._own_peaks: dict[str, tuple[int, float]] = {}
        self._records: Sequence[PeerRecord] = ()
        self._spans: dict[HolderName, _Sighting] = {}
        self._head_blocks = 0.0
        self._sparsity = 1.0  # a block's weights, against those that one token reads
        self._narrow: dict[tuple[str, str], tuple[float, float]] = {}  # bytes a second, and until when

    def see(self, records: Sequence[PeerRecord], now: float) -> None:
        self._records, known, self._spans = records, self._spans, {}
        vars(self).pop("_distances", None)
        self._own_peaks = {p: peak for p, peak in self._own_peaks.items() if now - peak[1] < _RECORD_SECONDS}
        for record in records:
            devices = record.intent.offer.devices if record.intent.offer else ()
            for index, load in enumerate(record.spans):
                name = record.peer, load.span.service
                sighting = self._spans[name] = known.get(name) or _Sighting()
                if index < len(devices) and any(sizes := devices[index].footprint.block_reads):
                    block_bytes = sum(sizes) / len(sizes)
                    sighting.offered = block_bytes / devices[index].bytes_per_second
                    self._head_blocks = devices[index].footprint.head_bytes / block_bytes
                    self._sparsity = sum(devices[index].footprint.block_bytes) / sum(sizes)
                if record.sequence != sighting.sequence or record.peer == self._entry:
                    sighting.sequence = record.sequence
                    # The record may count legs of ours that have ended since.
                    own = max(self._own_legs[record.peer], self._own_peaks.get(record.peer, (0, 0))[0])
                    sighting.recorded_legs = max(0, load.legs - own)
                    self._note_speed(sighting, load, now)

    def hear(self, holder: Holder, load: SpanLoad, now: float) -> None:
        """From a leg that has just opened."""
        if sighting := self._spans.get(holder.name):
            sighting.heard_legs = max(0, load.legs - self._own_legs[holder.peer])
            sighting.heard_until = now + _HEARD_SECONDS
            self._note_speed(sighting, load, now)

    def note_leaving(self, peer: str, now: float) -> None:
        """Comes just before one of our legs there is counted out."""
        peak, at = self._own_peaks.get(peer, (0, 0))
        if self._own_legs[peer] >= peak or now - at >= _RECORD_SECONDS:
            self._own_peaks[peer] = self._own_legs[peer], now

    def _note_speed(self, sighting: _Sighting, load: SpanLoad, now: float) -> None:
        seconds, blocks = load.seconds_per_block, load.span.blocks
        if seconds and blocks.end == self._blocks:  # its measurement includes the head
            seconds *= blocks.count / (blocks.count + self._head_blocks)
        if seconds != sighting.measured:
            sighting.measured, sighting.measured_at = seconds, now
        if load.reading != sighting.reading:
            sighting.reading, sighting.reading_at = load.reading, now

    def note_reading(self, known: Mapping[Hop, int], total: int, started: float, now: float) -> None:
        """Nothing measures bandwidth, so it is learnt from a long prompt that had its route to itself."""
        hops, crossed, took = list(known), total - max(known.values()), now - started
        measured = all((span := self._spans.get(hop.holder.name)) and span.reading for hop in hops)
        if crossed <= 2 * limits.STEP_TOKENS or not measured or machines_of(hops) == 1:
            return
        if took > _LINK_SUSPICION * Pipeline(hops, known, total, self.reading(now, opened=True)).seconds:
            rate = crossed * hops[0].holder.span.cache.output_bytes / took
            self._narrow = {pair: seen for pair, seen in self._narrow.items() if seen[1] > now}
            for first, second in itertools.pairwise(hop.holder.peer for hop in hops):
                self._narrow[first, second] = self._narrow[second, first] = rate, now + _SPEED_SECONDS

    @cached_property
    def _distances(self) -> Distances:
        return Distances(self._records, self._entry)

    def forecast(self, cached: Mapping[Hop, int], new_tokens: int, now: float) -> Forecast:
        """For a call of about `new_tokens`, some of whose prompt tokens are `cached` on some legs."""
        alone = self._block_seconds(now)
        slowest = max(alone.values(), default=_UNKNOWN_BLOCK_SECONDS)
        # A batch reads the weights once, so company costs less than its number.
        loaded = {name: alone[name] * math.sqrt(1 + self._legs_on(name, now)) for name in self._spans}
        savings = {
            hop: tokens * hop.blocks.count * alone.get(hop.holder.name, 0) * _READING_SHARE / new_tokens
            for hop, tokens in cached.items()
        }
        return Forecast(loaded, slowest, self._head_blocks, self._distances, savings)

    def reading(self, now: float, *, opened: bool = False) -> ReadingForecast:
        """Once the prompt's legs have `opened`, they are not their own company."""
        alone, distances = self._block_seconds(now), self._distances
        shares = [s.reading / alone[name] for name, s in self._spans.items() if s.reading]
        share = statistics.median_low(shares or [_READING_SHARE])

        def block(name: HolderName) -> BlockCost:
            if (span := self._spans.get(name)) is None:
                return BlockCost(share * _UNKNOWN_BLOCK_SECONDS, _UNKNOWN_BLOCK_SECONDS)
            token = span.reading or share * alone[name]
            if now - span.reading_at > _SPEED_SECONDS:
                token = min(token, share * alone[name])
            company = math.sqrt(1 + max(0, self._legs_on(name, now) - opened))
            return BlockCost(token * company, alone[name] * self._sparsity)

        def rate(sender: str, receiver: str) -> float:
            seen, until = self._narrow.get((sender, receiver), (0, 0))
            return seen if until > now else _TRIP_BYTES / (2 * distances(sender, receiver))

        return ReadingForecast(block, distances, rate)

    def idle(self, holders: Sequence[Holder], now: float) -> list[Holder]:
        """Those on whose machines no leg runs."""
        busy = {machine_of(h) for h in holders if h.name not in self._spans or self._legs_on(h.name, now)}
        return [holder for holder in holders if machine_of(holder) not in busy]

    def _legs_on(self, name: HolderName, now: float) -> int:
        sighting = self._spans[name]
        others = sighting.heard_legs if now < sighting.heard_until else sighting.recorded_legs
        return others + self._own_legs[name[0]]

    def _block_seconds(self, now: float) -> dict[HolderName, float]:
        """Offers leave out all overheads, so they are scaled by how they compare with measurements."""
        spans = self._spans.values()
        scale = statistics.median_low(
            [s.measured / s.offered for s in spans if s.measured and s.offered] or [1]
        )
        known = [pace for s in spans if (pace := s.measured or scale * (s.offered or 0))]
        typical = statistics.median_low(known or [_UNKNOWN_BLOCK_SECONDS])
        seconds = {}
        for name, s in self._spans.items():
            guess = _DOUBT * (scale * s.offered if s.offered else typical)
            outdated = now - s.measured_at > _SPEED_SECONDS
            seconds[name] = guess if not s.measured else min(guess, s.measured) if outdated else s.measured
        return seconds
