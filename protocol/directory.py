"""One peer's knowledge of the others: whose record is newest, who is gone, and whom to try again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from peerd.protocol import limits
from peerd.protocol.frames import DECODE_ERRORS
from peerd.protocol.model import ModelInfo
from peerd.protocol.records import PeerRecord, SignedRecord

_SIGNING_CONTEXT = b"peerd record\0"
_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 30.0


class BadRecord(Exception):
    pass


def sign_record(record: PeerRecord, sign: Callable[[bytes], bytes]) -> SignedRecord:
    payload = msgspec.msgpack.encode(record)
    return SignedRecord(payload, sign(_SIGNING_CONTEXT + payload))


def check_record(
    signed: SignedRecord, model: ModelInfo, verify: Callable[[str, bytes, bytes], bool]
) -> PeerRecord:
    if len(signed.payload) > limits.RECORD_BYTES:
        raise BadRecord(f"the record has {len(signed.payload)} bytes; the limit is {limits.RECORD_BYTES}")
    try:
        record = msgspec.msgpack.decode(signed.payload, type=PeerRecord)
    except DECODE_ERRORS as error:
        raise BadRecord(f"the record is malformed: {error}") from None
    if not verify(record.peer, _SIGNING_CONTEXT + signed.payload, signed.signature):
        raise BadRecord(f"the record of {record.peer} is not signed by it")
    if record.model != model.manifest.digest:
        raise BadRecord(f"{record.peer} serves model {record.model[:12]!r}, not {model.manifest}")
    for load in record.spans:
        if not load.span.blocks.start < load.span.blocks.end <= model.blocks:
            raise BadRecord(f"{record.peer} claims blocks {load.span.blocks} of {model.blocks}")
    return record


@dataclass
class _Known:
    record: PeerRecord
    signed: SignedRecord
    signed_at: float  # on our own clock, like every time here
    gone: bool = False
    retry_at: float = 0.0
    retry_after: float = _FIRST_RETRY_SECONDS


class Directory:
    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}

    @property
    def live(self) -> list[PeerRecord]:
        return [known.record for known in self._known.values() if not known.gone]

    @property
    def gone(self) -> list[PeerRecord]:
        return [known.record for known in self._known.values() if known.gone]

    @property
    def sequences(self) -> dict[str, int]:
        return {peer: known.record.sequence for peer, known in self._known.items()}

    def learn(self, record: PeerRecord, signed: SignedRecord, now: float, *, first_hand: bool) -> None:
        """Only a peer's own voice brings it back: others may reach a peer that we cannot."""
        old = self._known.get(record.peer)
        if old is None and len(self._known) >= limits.KNOWN_PEERS:
            return
        if old is not None and record.sequence <= old.record.sequence:
            old.gone = old.record.leaving or (old.gone and not first_hand)
        elif signed.age < record.lifetime:
            gone = record.leaving or (old is not None and old.gone and not first_hand)
            retry_at = now + _LAST_RETRY_SECONDS if record.leaving else now
            self._known[record.peer] = _Known(record, signed, now - signed.age, gone, retry_at)

    def newer_than(self, sequences: Mapping[str, int], now: float) -> list[SignedRecord]:
        return [
            msgspec.structs.replace(known.signed, age=now - known.signed_at)
            for peer, known in self._known.items()
            if known.record.sequence > sequences.get(peer, -1)
            and now - known.signed_at < known.record.lifetime
        ]

    def lose(self, peer: str, now: float) -> None:
        """The first retry is due at once, and later ones ever more rarely."""
        known = self._known.get(peer)
        if known is not None and not known.gone:
            known.gone, known.retry_at, known.retry_after = True, now, _FIRST_RETRY_SECONDS

    def take_due(self, now: float) -> list[PeerRecord]:
        """Lets records expire, and lists the gone peers whose retry is due."""
        due = []
        for peer, known in list(self._known.items()):
            age = now - known.signed_at
            if age > limits.FORGET_SECONDS:
                del self._known[peer]
                continue
            if age > known.record.lifetime:
                self.lose(peer, now)
            if known.gone and known.retry_at <= now:
                due.append(known.record)
                known.retry_at = now + known.retry_after
                known.retry_after = min(2 * known.retry_after, _LAST_RETRY_SECONDS)
        return due
