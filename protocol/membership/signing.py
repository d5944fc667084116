"""Signing a peer record, and deciding whether to believe one."""

from collections.abc import Callable, Iterator, Mapping

import msgspec

from peerd.protocol import limits
from peerd.protocol.errors import DECODE_ERRORS
from peerd.protocol.membership.records import PeerRecord, SignedRecord, misfit
from peerd.protocol.model import ModelInfo

_SIGNING_CONTEXT = b"peerd record\0"
_LARGEST_NUMBER = 2**53  # more than any machine's memory, and exact as a float


class BadRecord(Exception):
    pass


def sign_record(record: PeerRecord, sign: Callable[[bytes], bytes]) -> SignedRecord:
    payload = msgspec.msgpack.encode(record)
    if len(payload) > limits.RECORD_BYTES:  # routing can do without them
        payload = msgspec.msgpack.encode(msgspec.structs.replace(record, round_trips={}))
    return SignedRecord(payload, sign(_SIGNING_CONTEXT + payload))


def check_record(
    signed: SignedRecord, models: Mapping[str, ModelInfo], verify: Callable[[str, bytes, bytes], bool]
) -> PeerRecord:
    if len(signed.payload) > limits.RECORD_BYTES:
        raise BadRecord(f"the record has {len(signed.payload)} bytes; the limit is {limits.RECORD_BYTES}")
    try:
        record = msgspec.msgpack.decode(signed.payload, type=PeerRecord)
    except DECODE_ERRORS as error:
        raise BadRecord(f"the record is malformed: {str(error)[:200]}") from None
    if not verify(record.peer, _SIGNING_CONTEXT + signed.payload, signed.signature):
        raise BadRecord(f"the record of {record.peer} is not signed by it")
    check_contents(record, models)
    return record


def check_contents(record: PeerRecord, models: Mapping[str, ModelInfo]) -> None:
    """`models` are those that this peer knows, by digest. A record may be the first news of another."""
    model = models.get(record.model)
    if reason := misfit(record, model.blocks if model else None):
        raise BadRecord(reason)
    for number in _integers((record.spans, record.intent, record.models, record.sessions, record.tasks)):
        if not 0 <= number <= _LARGEST_NUMBER:
            raise BadRecord(f"{record.peer} gives the impossible amount {number}")


def _integers(value: object) -> Iterator[int]:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    if isinstance(value, tuple):
        for part in value:
            yield from _integers(part)
    elif isinstance(value, int):
        yield value
