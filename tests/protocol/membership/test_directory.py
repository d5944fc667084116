import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.directory import Directory, digests_of
from peerd.protocol.membership.gossip import is_worth_telling
from peerd.protocol.membership.records import (
    Claim,
    DefaultModel,
    DeviceOffer,
    Intent,
    ModelsState,
    Offer,
    PeerRecord,
    Rumour,
    SpanLoad,
)
from peerd.protocol.membership.signing import BadRecord, check_record, sign_record
from peerd.protocol.model import Blocks, CacheShape, CacheTerm, Footprint, Manifest, ModelInfo, Sampling
from tests.protocol.seeded import seeded
from tests.protocol.swarms import holder

MODEL = ModelInfo(Manifest("model", None, {"config.json": "00"}), 6, 100, 100, frozenset(), Sampling())


def signature(peer, data):
    return hashlib.sha256(peer.encode() + data).digest()


def signed(record, by=None):
    return sign_record(record, lambda data: signature(by or record.peer, data))


def check(envelope):
    return check_record(
        envelope, {MODEL.manifest.digest: MODEL}, lambda peer, data, given: signature(peer, data) == given
    )


def record_of(peer="a", sequence=1, **fields):
    return replace(PeerRecord(Contact(peer), sequence, MODEL.manifest.digest, "0.1.0", 100.0), **fields)


def learn(directory, record, now=0.0, age=0.0, doubted=False):
    return directory.learn(record, Rumour(replace(signed(record), age=age), doubted), now)


def offering(block_bytes=(10,) * 6, on_disk=(), **device):
    device = DeviceOffer(
        **{"footprint": Footprint(block_bytes, 1, 1, 0, CacheShape(1, 1)), "memory": 100} | device
    )
    return signed(record_of(intent=Intent(Offer((device,), None, 100, True, on_disk))))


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
        (signed(record_of(spans=(SpanLoad(holder("a", 4, 7).span),))), "4:7"),
        (signed(record_of(spans=(SpanLoad(holder("a", 3, 3).span),))), "3:3"),
        (signed(record_of(lifetime=float("nan"))), "malformed"),
        (signed(record_of(model="x" * limits.RECORD_BYTES)), "limit"),
        (signed(record_of(intent=Intent(claim=Claim(Blocks(5, 9))))), "5:9"),
        (signed(record_of(spans=(SpanLoad(holder("a", 0, 6).span, 0, 0, 0, float("inf")),))), "malformed"),
        (signed(record_of(round_trips={"b": float("nan")})), "malformed"),
        (offering(on_disk=(Blocks(4, 2),)), "4:2"),
        (offering(block_bytes=(10,) * 5), "sizes of 5 blocks"),
        (offering(block_bytes=(-10,) * 6), "impossible amount -10"),
        (offering(memory=2**63), "impossible amount"),
        (offering(bytes_per_second=float("nan")), "malformed"),
    ],
)
def test_a_bad_record_is_refused_with_the_reason(envelope, reason):
    with pytest.raises(BadRecord, match=reason):
        check(envelope)


@pytest.mark.parametrize(("blocks", "read_bytes"), [(126, 0), (94, 2**30)], ids=["dense", "experts"])
def test_the_record_of_a_large_machine_fits(blocks, read_bytes):
    name, large, cache = "12D3KooW" + "x" * 42, 7 * 2**30, CacheShape(2**20, 2**20, 64, 2**20)
    device = DeviceOffer(Footprint((large,) * blocks, large, large, large, cache, read_bytes), 20 * large)
    span = replace(
        holder("a", 0, 6).span, cache=cache, cache_bytes=large, precision="f" * 64, device="cuda:7"
    )
    # Only the kernel gives terms, and only one device is a processor.
    hybrid = [(8192, 1, 4), (5_000_000, 3, 4, 1), (40_000, 3, 4, 512), (32_768, 1, 126)]
    uneven = replace(cache, terms=tuple(CacheTerm(*term) for term in hybrid))
    native_span = replace(span, cache=uneven, device="cpu")
    native_device = replace(device, footprint=replace(device.footprint, cache=uneven))
    on_disk = tuple(Blocks(start, start + 1) for start in range(0, 126, 2))
    record = record_of(
        contact=Contact(name, (Address("f" * 39, 65535),) * limits.ADDRESSES_PER_PEER),
        spans=tuple(SpanLoad(each, 1000, large, large, 0.1) for each in [span] * 7 + [native_span]),
        intent=Intent(
            Offer((device,) * 7 + (native_device,), large, 2**20, True, on_disk),
            Claim(Blocks(0, 126), "s" * 200),
        ),
        round_trips={f"{name}{number}": 0.1 for number in range(limits.ROUND_TRIPS)},
        name="\N{CJK UNIFIED IDEOGRAPH-4E2D}" * 32,
        models=ModelsState(
            DefaultModel(1000, "f" * 64), ("f" * 12,) * limits.MODELS, True, True, True, True, (large,) * 8
        ),
    )
    assert len(signed(record).payload) <= limits.RECORD_BYTES


@seeded()
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.booleans())), st.randoms())
def test_directories_agree_whatever_the_order_of_the_rumours(arrivals, random):
    newest = {peer: (sequence, doubted) for peer, sequence, doubted in sorted(arrivals)}
    standing = {peer: 2 * sequence for peer, (sequence, doubted) in newest.items() if not doubted}
    directory = Directory()
    for peer, sequence, doubted in random.sample(arrivals, len(arrivals)):
        learn(directory, record_of(peer, sequence), doubted=doubted)
    directory.expire(limits.DOUBT_SECONDS)
    assert {record.peer for record in directory.live} == standing.keys()
    assert digests_of(directory.versions) == digests_of(standing) != digests_of(standing | {"a": 99})


def test_only_its_own_voice_brings_a_lost_peer_back():
    directory = Directory()
    learn(directory, record_of())
    directory.lose("a", 0)
    learn(directory, record_of(sequence=2))
    assert directory.live == []
    directory.reach("a")
    assert directory.live == [record_of(sequence=2)]
    learn(directory, record_of(sequence=4, leaving=True))
    learn(directory, record_of(sequence=3))
    directory.reach("a")
    assert directory.live == []


def test_a_doubt_removes_only_a_peer_that_does_not_answer_it():
    directory = Directory()
    for peer in "ab":
        learn(directory, record_of(peer))
        learn(directory, record_of(peer), doubted=True)
    directory.expire(limits.DOUBT_SECONDS - 0.1)
    assert directory.gone == []
    learn(directory, record_of("b", 2))
    directory.expire(limits.DOUBT_SECONDS)
    assert directory.gone == [record_of("a")]


def test_a_record_ages_across_peers_whose_clocks_differ():
    near, far = Directory(), Directory()
    learn(near, record_of(), now=0)
    far.learn(record_of(), near.rumour("a", 60), 5000)
    far.expire(5039)
    assert far.gone == []
    far.expire(5041)
    assert (far.gone, far.versions) == ([record_of()], {})
    assert far.forget_old(5041 + limits.FORGET_SECONDS) == [record_of()]
    assert "a" not in far


def test_a_lost_peer_is_tried_at_once_and_then_ever_more_rarely():
    directory = Directory()
    learn(directory, record_of())
    directory.lose("a", 0)
    tries = [tick / 4 for tick in range(400) if directory.take_due(tick / 4)]
    assert tries == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 31.75, 61.75, 91.75]


def test_the_number_of_known_peers_is_bounded_and_the_departed_make_room():
    directory = Directory()
    for number in range(limits.KNOWN_PEERS + 1):
        learn(directory, record_of(f"p{number}"))
    assert len(directory.live) == limits.KNOWN_PEERS
    learn(directory, record_of("p0", 2, leaving=True))
    assert learn(directory, record_of("new"))
    assert "p0" not in directory


def test_the_revision_rises_with_the_live_peers_and_their_offers_but_not_their_figures():
    directory = Directory()

    def revises(change):
        before = directory.revision
        change()
        return directory.revision > before

    assert revises(lambda: learn(directory, record_of(sessions=0)))
    assert not revises(lambda: learn(directory, record_of(sequence=2, sessions=5, round_trips={"b": 0.1})))
    assert directory.live[0].sessions == 5
    assert revises(lambda: learn(directory, record_of(sequence=3, sessions=5, intent=Intent(paused=True))))
    assert revises(lambda: directory.lose("a", 1.0))
    assert revises(lambda: directory.reach("a"))
    assert not revises(lambda: directory.expire(1.0))
    assert revises(lambda: directory.expire(1.0 + limits.DOUBT_SECONDS))
    assert directory.live == []


@pytest.mark.parametrize(
    ("told", "measured", "peers", "worth"),
    [(1, 2, 200, True), (5, 10, 200, False), (5, 16, 200, True), (4, 8, 9, True), (4, 4, 5, False)],
)
def test_more_round_trips_are_news_only_in_a_short_list_or_in_bulk(told, measured, peers, worth):
    before, after = (
        record_of(lifetime=1000.0, round_trips={f"p{n}": 0.01 for n in range(count)})
        for count in (told, measured)
    )
    assert is_worth_telling(before, after, age=200, peers=peers) == worth
