"""One peer's knowledge of the others: whose record is newest, who is gone, and whom to try again.

Versions order what the swarm says of a peer, so all directories come to agree on those. Whether this
peer can reach another is its own affair, and is never compared.
"""

import math
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import msgspec

from peerd.protocol import limits
from peerd.protocol.membership.gossip import offer_of
from peerd.protocol.membership.records import PeerRecord, Rumour, SignedRecord

_BUCKETS = 32
_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 30.0
_DOUBT_AGAIN_SECONDS = 60.0
_LONGEST_DELAY_SECONDS = 30.0  # of a rumour that is merely late
_REMEMBERED_SEQUENCES = 40  # enough to span that delay


def version_of(record: PeerRecord, *, doubted: bool = False) -> int:
    """A doubt outranks the record that it is about, and the next record outranks the doubt."""
    return 2 * record.sequence + doubted


def _bucket_of(peer: str) -> int:
    return zlib.crc32(peer.encode()) % _BUCKETS


def digests_of(versions: Mapping[str, int]) -> list[int]:
    digests = [0] * _BUCKETS
    for peer, version in sorted(versions.items()):
        bucket = _bucket_of(peer)
        digests[bucket] = zlib.crc32(f"{peer} {version} ".encode(), digests[bucket])
    return digests


def in_buckets(versions: Mapping[str, int], buckets: Container[int]) -> dict[str, int]:
    return {peer: version for peer, version in versions.items() if _bucket_of(peer) in buckets}


@dataclass
class _Known:
    record: PeerRecord
    signed: SignedRecord
    signed_at: float  # on our own clock, like every time here
    doubted_at: float | None = None
    gone_at: float | None = None  # it left, expired, or let a doubt stand
    unreached: bool = False  # by us
    retry_at: float = math.inf
    retry_after: float = _FIRST_RETRY_SECONDS
    may_doubt_at: float = -math.inf
    learned: list[tuple[float, int]] = field(default_factory=list)  # when, and which sequence number

    @property
    def version(self) -> int:
        return version_of(self.record, doubted=self.doubted_at is not None)

    @property
    def live(self) -> bool:
        return self.gone_at is None and not self.unreached

    @property
    def standing(self) -> bool:
        return self.gone_at is None and self.doubted_at is None

    @property
    def offer(self) -> object:
        return offer_of(self.record) if self.live else None

    @property
    def expires_at(self) -> float:
        if self.gone_at is not None:
            return math.inf
        doubt_stands_at = math.inf if self.doubted_at is None else self.doubted_at + limits.DOUBT_SECONDS
        return min(self.signed_at + self.record.lifetime, doubt_stands_at)


class Directory:
    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}
        self._by_signature: dict[bytes, _Known] = {}
        self._expelled: frozenset[str] = frozenset()
        self.revision = 0  # rises whenever the live peers or their offers change
        self._live: list[PeerRecord] | None = None
        # Nothing is due before these, so that an idle tick costs the same in a swarm of any size.
        self._next_expiry = self._next_retry = math.inf

    def __contains__(self, peer: str) -> bool:
        return peer in self._known

    @property
    def live(self) -> list[PeerRecord]:
        if self._live is None:
            self._live = [known.record for known in self._known.values() if known.live]
        return self._live.copy()

    @property
    def gone(self) -> list[PeerRecord]:
        return [known.record for known in self._known.values() if not known.live]

    @property
    def present(self) -> list[PeerRecord]:
        """The live, and those that only we may have lost."""
        return [known.record for known in self._known.values() if known.gone_at is None]

    @property
    def versions(self) -> dict[str, int]:
        """Leaves out the departed, whom each peer forgets in its own time."""
        return {peer: known.version for peer, known in self._known.items() if known.standing}

    def version(self, peer: str) -> int:
        return self._known[peer].version if peer in self._known else -1

    def is_live(self, peer: str) -> bool:
        return peer in self._known and self._known[peer].live

    def record(self, peer: str) -> PeerRecord:
        return self._known[peer].record

    def recognise(self, signed: SignedRecord) -> PeerRecord | None:
        """Every neighbour brings the same record, and one check of its signature is enough."""
        known = self._by_signature.get(signed.signature)
        return known.record if known and known.signed.payload == signed.payload else None

    def rumour(self, peer: str, now: float) -> Rumour:
        known = self._known[peer]
        signed = msgspec.structs.replace(known.signed, age=now - known.signed_at)
        return Rumour(signed, known.doubted_at is not None)

    def is_replay(self, record: PeerRecord, now: float) -> bool:
        known = self._known.get(record.peer)
        return known is not None and any(
            record.sequence < sequence and now - at > _LONGEST_DELAY_SECONDS for at, sequence in known.learned
        )

    def learn(self, record: PeerRecord, rumour: Rumour, now: float) -> bool:
        """Returns whether it was news."""
        known = self._known.get(record.peer)
        if version_of(record, doubted=rumour.doubted) <= self.version(record.peer):
            return False
        if known is None:
            if record.peer in self._expelled or rumour.signed.age >= record.lifetime or not self._make_room():
                return False
            known = self._known[record.peer] = _Known(record, rumour.signed, now, gone_at=now)
        else:
            del self._by_signature[known.signed.signature]
        offer = known.offer
        if known.unreached and (not known.standing or record.contact != known.record.contact):
            known.retry_at = now
        known.record, known.signed, known.signed_at = record, rumour.signed, now - rumour.signed.age
        self._by_signature[known.signed.signature] = known
        known.learned = [*known.learned[1 - _REMEMBERED_SEQUENCES :], (now, record.sequence)]
        known.doubted_at = now if rumour.doubted else None
        if record.leaving or rumour.signed.age >= record.lifetime:
            known.gone_at, known.retry_at = now, math.inf
        elif not rumour.doubted:
            known.gone_at = None
        self._note_change(known, offer)
        return True

    def reach(self, peer: str) -> bool:
        """Notes a peer's own voice, since others may reach one that we cannot. Returns whether it is back."""
        known = self._known.get(peer)
        if known is None or not known.unreached:
            return False
        known.unreached, known.retry_at, known.may_doubt_at = False, math.inf, -math.inf
        self._note_change(known, None)
        return True

    def lose(self, peer: str, now: float) -> bool:
        """Notes that we failed to reach a peer. Returns whether that is a doubt for the others to hear."""
        known = self._known.get(peer)
        if known is None or known.gone_at is not None:
            return False
        offer = known.offer
        if not known.unreached:
            known.unreached, known.retry_at, known.retry_after = True, now, _FIRST_RETRY_SECONDS
        doubts = known.doubted_at is None and now >= known.may_doubt_at
        if doubts:
            known.doubted_at, known.may_doubt_at = now, now + _DOUBT_AGAIN_SECONDS
        self._note_change(known, offer)
        return doubts

    def expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        for known in self._known.values():
            if now >= known.expires_at:
                offer, known.gone_at = known.offer, now
                self._note_change(known, offer)
        self._next_expiry = min((known.expires_at for known in self._known.values()), default=math.inf)

    def take_due(self, now: float) -> list[PeerRecord]:
        """Those whom we lost, at once and then ever more rarely. That ends if the swarm lost them too."""
        if now < self._next_retry:
            return []
        due = [known for known in self._known.values() if known.retry_at <= now]
        for known in due:
            given_up = known.gone_at is not None and known.retry_after == _LAST_RETRY_SECONDS
            known.retry_at = math.inf if given_up else now + known.retry_after
            known.retry_after = min(2 * known.retry_after, _LAST_RETRY_SECONDS)
        self._next_retry = min((known.retry_at for known in self._known.values()), default=math.inf)
        return [known.record for known in due]

    def expel(self, peers: frozenset[str]) -> list[str]:
        """Their records are never taken again. Returns those that were known."""
        self._expelled, self._live = peers, None
        self.revision += 1
        return [self._forget(peer).peer for peer in sorted(peers) if peer in self._known]

    def forget_old(self, now: float) -> list[PeerRecord]:
        return [self._forget(peer) for at, peer in self._departures() if now - at >= limits.FORGET_SECONDS]

    def _note_change(self, known: _Known, offer_before: object) -> None:
        self.revision += known.offer != offer_before
        self._live = None
        self._next_expiry = min(self._next_expiry, known.expires_at)
        self._next_retry = min(self._next_retry, known.retry_at)

    def _departures(self) -> list[tuple[float, str]]:
        return [(known.gone_at, peer) for peer, known in self._known.items() if known.gone_at is not None]

    def _make_room(self) -> bool:
        if len(self._known) >= limits.KNOWN_PEERS and (departures := self._departures()):
            self._forget(min(departures)[1])
        return len(self._known) < limits.KNOWN_PEERS

    def _forget(self, peer: str) -> PeerRecord:
        known = self._known.pop(peer)
        del self._by_signature[known.signed.signature]
        return known.record
