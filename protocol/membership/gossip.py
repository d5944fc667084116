"""Whom a peer keeps as neighbours, and what is worth telling them."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

from peerd.protocol import limits
from peerd.protocol.membership.records import Incarnation, PeerRecord, SpanLoad

_SMALL_SWARM = 4
_LOAD_SECONDS = 2.0
_PROGRESS_SECONDS = 1.0
_NEW_SAMPLE_WEIGHT = 0.25
_DRIFT_SHARE = 0.3
_DRIFT_SECONDS = 0.002
# A record's age leaves out its time on the wire, so without this two twins could each feel the elder.
_SAME_AGE_SECONDS = 1.0


@lru_cache(maxsize=2 * limits.KNOWN_PEERS)
def _place(peer: str) -> int:
    return int.from_bytes(hashlib.sha256(peer.encode()).digest()[:8])


def choose_neighbours(own: str, others: Sequence[PeerRecord], *, inbound: bool) -> list[PeerRecord]:
    """The next peer round a ring, so that each is watched, and one across it, so that news takes few hops.

    A peer that nobody can dial takes all who can be, since their links to it need its connections.
    """
    dialable = [record for record in others if record.inbound]
    if not inbound:
        return dialable[: limits.CONNECTIONS // 2]
    if len(dialable) < _SMALL_SWARM:
        return dialable
    successor = min(dialable, key=lambda record: (_place(record.peer) - _place(own)) % 2**64)
    across = _place(f"across from {own}")
    dialable.remove(successor)
    return [successor, min(dialable, key=lambda record: (_place(record.peer) - across) % 2**64)]


def gist_of(record: PeerRecord) -> object:
    """What others must hear of at once: who offers what, and where."""
    intent = record.intent
    return (
        (record.contact, record.inbound, record.sessions is None, record.model, record.models),
        [(load.span, load.draining) for load in record.spans],
        (intent.offer, intent.claim and intent.claim.blocks, intent.paused, intent.stopping),
        record.key_mark,
    )


def offer_of(record: PeerRecord) -> object:
    """All that a record says, but for its loads, speeds and round trips."""
    return gist_of(record), record.intent


def must_yield(own: Incarnation, other: Incarnation, *, age: float) -> bool:
    """Only a twin can have answered this run's record, never an earlier run. The younger one yields."""
    return other.displaced == own.id and other.seconds + age + _SAME_AGE_SECONDS > own.seconds


def _scale(peers: int) -> float:
    """Everyone hears every record, so each peer of a larger swarm speaks more rarely."""
    return max(1.0, peers / _SMALL_SWARM)


def lifetime_among(peers: int) -> float:
    return limits.RECORD_LIFETIME_SECONDS * _scale(peers)


def is_worth_telling(told: PeerRecord, current: PeerRecord, *, age: float, peers: int) -> bool:
    if gist_of(told) != gist_of(current) or age >= told.lifetime / 3:
        return True
    if told.intent != current.intent and age >= _PROGRESS_SECONDS:
        return True
    return age >= _LOAD_SECONDS * _scale(peers) and (
        (told.spans, told.sessions) != (current.spans, current.sessions)
        or _grown(len(told.round_trips), len(current.round_trips), peers)
        or _drifted(told.round_trips, current.round_trips)
    )


def _grown(told: int, current: int, peers: int) -> bool:
    """A few more round trips are no news, or a few joins would make every peer speak."""
    most = min(limits.ROUND_TRIPS, peers - 1)
    return current > told and (told < _SMALL_SWARM or 2 * (current - told) >= most)


def _drifted(told: Mapping[str, float], current: Mapping[str, float]) -> bool:
    return any(
        abs(current[peer] - told[peer]) > _DRIFT_SECONDS + _DRIFT_SHARE * told[peer]
        for peer in told.keys() & current.keys()
    )


def smoothed(before: float | None, sample: float) -> float:
    """A busy loop only ever adds to a round trip, so a rise is believed more slowly than a fall."""
    if before is None:
        return sample
    if sample < before:
        return sample + _NEW_SAMPLE_WEIGHT * (before - sample)
    return before + _NEW_SAMPLE_WEIGHT * min(sample - before, 4 * before + _DRIFT_SECONDS)


def useful_round_trips(
    spans: Sequence[SpanLoad], others: Sequence[PeerRecord], measured: Mapping[str, float]
) -> dict[str, float]:
    """First the peers that could run the next leg, then other holders, then the rest; each nearest first."""
    ends = [load.span.blocks.end for load in spans]

    def rank(record: PeerRecord) -> tuple[bool, bool, float]:
        held = [load.span.blocks for load in record.spans]
        follows = any(blocks.start <= end < blocks.end for blocks in held for end in ends)
        return not follows, not held, measured[record.peer]

    ranked = sorted((record for record in others if record.peer in measured), key=rank)
    return {record.peer: measured[record.peer] for record in ranked[: limits.ROUND_TRIPS]}
