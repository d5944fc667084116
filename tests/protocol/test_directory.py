import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from peerd.protocol import limits
from peerd.protocol.contact import Contact
from peerd.protocol.directory import BadRecord, Directory, check_record, sign_record
from peerd.protocol.model import Manifest, ModelInfo, Sampling
from peerd.protocol.records import PeerRecord, SpanLoad
from tests.protocol.seeded import seeded
from tests.protocol.swarms import holder

MODEL = ModelInfo(Manifest("model", None, {"config.json": "00"}), 6, 100, 100, frozenset(), Sampling())


def signature(peer, data):
    return hashlib.sha256(peer.encode() + data).digest()


def signed(record, by=None):
    return sign_record(record, lambda data: signature(by or record.peer, data))


def check(envelope):
    return check_record(envelope, MODEL, lambda peer, data, given: signature(peer, data) == given)


def record_of(peer="a", sequence=1, **fields):
    return replace(PeerRecord(Contact(peer), sequence, MODEL.manifest.digest, "0.1.0", 100.0), **fields)


def learn(directory, record, now=0.0, age=0.0, first_hand=True):
    directory.learn(record, replace(signed(record), age=age), now, first_hand=first_hand)


def test_a_record_is_refused_if_any_byte_changes():
    record = record_of(spans=(SpanLoad(holder("a", 0, 6).span),))
    envelope = signed(record)
    assert check(envelope) == record
    for index in range(len(envelope.payload)):
        payload = bytearray(envelope.payload)
        payload[index] ^= 1
        with pytest.raises(BadRecord):
            check(replace(envelope, payload=bytes(payload)))


@pytest.mark.parametrize(
    ("envelope", "reason"),
    [
        (signed(record_of(), by="b"), "not signed"),
        (signed(record_of(model="other")), "serves model 'other'"),
        (signed(record_of(spans=(SpanLoad(holder("a", 4, 7).span),))), "4:7"),
        (signed(record_of(spans=(SpanLoad(holder("a", 3, 3).span),))), "3:3"),
        (signed(record_of(lifetime=float("nan"))), "malformed"),
        (signed(record_of(model="x" * limits.RECORD_BYTES)), "limit"),
    ],
)
def test_a_bad_record_is_refused_with_the_reason(envelope, reason):
    with pytest.raises(BadRecord, match=reason):
        check(envelope)


@seeded()
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.booleans())))
def test_the_newest_record_wins_in_any_order(arrivals):
    directory = Directory()
    for peer, sequence, first_hand in arrivals:
        learn(directory, record_of(peer, sequence), first_hand=first_hand)
    newest = {peer: sequence for peer, sequence, _ in sorted(arrivals)}
    assert {record.peer: record.sequence for record in directory.live} == newest
    passed_on = {check(envelope).peer for envelope in directory.newer_than({"a": 3}, 0)}
    assert passed_on == {peer for peer, sequence in newest.items() if peer != "a" or sequence > 3}


def test_only_its_own_voice_brings_a_lost_peer_back():
    directory = Directory()
    learn(directory, record_of())
    directory.lose("a", 0)
    learn(directory, record_of(sequence=2), first_hand=False)
    assert directory.live == []
    learn(directory, record_of(sequence=3))
    assert directory.live == [record_of(sequence=3)]
    learn(directory, record_of(sequence=4, leaving=True), first_hand=False)
    learn(directory, record_of(sequence=3))
    assert directory.live == []


def test_a_record_ages_across_peers_whose_clocks_differ():
    near, far = Directory(), Directory()
    learn(near, record_of(), now=0)
    [envelope] = near.newer_than({}, 60)
    far.learn(check(envelope), envelope, 5000, first_hand=False)
    assert far.take_due(5039) == []
    assert far.take_due(5041) == far.gone == [record_of()]
    assert far.newer_than({}, 5041) == []
    far.take_due(5000 + limits.FORGET_SECONDS)
    assert far.sequences == {}


def test_a_lost_peer_is_tried_at_once_and_then_ever_more_rarely():
    directory = Directory()
    learn(directory, record_of())
    directory.lose("a", 0)
    tries = [tick / 4 for tick in range(400) if directory.take_due(tick / 4)]
    assert tries == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 31.75, 61.75, 91.75]


def test_the_number_of_known_peers_is_bounded():
    directory = Directory()
    for number in range(limits.KNOWN_PEERS + 1):
        learn(directory, record_of(f"p{number}"))
    assert len(directory.live) == limits.KNOWN_PEERS
