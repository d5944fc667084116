import itertools
import math
import random
from contextlib import nullcontext
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bench.placement import (
    CONTEXTS,
    MODELS,
    TOLERANCE,
    Swarm,
    best_seconds,
    grown,
    random_offer,
    random_offers,
    slowed_by_joiner,
    trial,
)
from peerd.protocol.membership.records import Claim, DeviceOffer, Intent, Offer
from peerd.protocol.model import Blocks, CacheShape, Footprint
from peerd.protocol.placing import moves
from peerd.protocol.placing.moves import Move
from peerd.protocol.placing.single_losses import Relief, SingleLosses
from tests.protocol.seeded import seeded

BLOCK, TOTAL = 10**8, 12
SIZES = Footprint((BLOCK,) * TOTAL, 0, 0, 0, CacheShape(block_bytes=1, output_bytes=1))
chances = st.integers(0, 10**6).map(random.Random)


def offer(blocks, speed=1e10, sizes=SIZES, **changes):
    """With memory for so many blocks, and their cache."""
    return replace(
        Offer((DeviceOffer(sizes, int((blocks + 0.01) * BLOCK), speed),), None, 32768, True), **changes
    )


def swarm_of(**peers):
    """Each peer is an offer, or an offer and the start and end of what it holds."""
    swarm = Swarm(TOTAL, random.Random(0))
    for peer, given_as in peers.items():
        offered, *held = given_as if isinstance(given_as, tuple) else (given_as,)
        swarm.add(peer, offered, Blocks(*held) if held else None)
    return swarm


def intend(swarm, peer, **changes):
    record = swarm.records[peer]
    swarm.records[peer] = replace(record, intent=replace(record.intent, **changes))


def test_streams_come_near_the_best_placement_with_few_moves_and_no_block_uncovered():
    outcomes = [trial(seed) for seed in range(20)]
    assert max(outcome.short_stream for outcome in outcomes) <= TOLERANCE
    assert sum(outcome.moves for outcome in outcomes) <= 4 * len(outcomes)
    assert not any(outcome.uncoverings or outcome.slowed_by_joiner for outcome in outcomes)


@pytest.mark.parametrize("seed", [31, 51, 66, 81, 132])
def test_a_swarm_that_was_short_of_memory_grows_into_a_fast_long_context(seed):
    outcome = trial(seed)
    assert max(outcome.short_stream, outcome.long_stream) <= TOLERANCE


@seeded(10)
@given(chances)
def test_peers_that_start_together_cover_the_model_without_moving(chance):
    offers = random_offers(chance)
    swarm = grown(offers, chance, together=True)
    assert swarm.seconds(CONTEXTS[-1]) < math.inf
    assert all(move.reason == "spare" for move in swarm.moves)


@pytest.mark.parametrize("seed", [*range(20, 24), 39, 42, 79, 252, 282, 323])
def test_a_slower_joiner_never_slows_a_stream_or_shortens_its_context(seed):
    chance = random.Random(seed)
    offers = random_offers(chance)
    swarm = grown(offers, chance)
    assert not slowed_by_joiner(swarm, offers[0], chance)
    assert not swarm.uncoverings


@seeded(5)
@given(chances)
def test_the_others_close_the_gap_of_any_one_loss_if_their_memory_can_and_else_stay(chance):
    records = (swarm := grown(random_offers(chance), chance)).records
    for lost in records:
        swarm.records, swarm.moves = {peer: r for peer, r in records.items() if peer != lost}, []
        swarm.settle()
        if best_seconds([r.intent.offer for r in swarm.records.values()], CONTEXTS[-1]) < math.inf:
            assert swarm.complete()
        else:
            assert not swarm.moves


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("peers", [3, 7, 20])
def test_equal_peers_with_no_block_to_spare_cover_the_model(peers, together):
    sizes = Footprint((BLOCK,) * (4 * peers - 3), BLOCK, 2 * BLOCK, 0, SIZES.cache)
    assert grown([offer(4, sizes=sizes)] * peers, random.Random(1), together).complete()


@pytest.mark.parametrize("on_disk", [(), (Blocks(0, TOTAL),)])
def test_peers_that_arrive_one_by_one_leave_one_gap_so_that_none_loads_twice(on_disk):
    sizes = Footprint((BLOCK,) * TOTAL, BLOCK // 2, BLOCK // 2, 0, SIZES.cache)
    swarm = grown([offer(5, sizes=sizes, on_disk=on_disk)] * 3, random.Random(0))
    assert swarm.complete() and not swarm.moves


@seeded(5)
@given(chances)
def test_a_large_swarm_shifts_its_spans_to_close_a_gap(chance):
    widths = [chance.randint(3, 6) for _ in range(16)]
    sizes = Footprint((BLOCK,) * (sum(widths) - 9), BLOCK, 2 * BLOCK, 0, SIZES.cache)
    swarm = grown([offer(width, 1e10 * chance.uniform(1, 9), sizes) for width in widths], chance)
    del swarm.records[chance.choice(list(swarm.records))]
    swarm.settle()
    assert swarm.complete()
    assert not swarm.uncoverings


def test_two_hundred_peers_under_churn_settle():
    chance = random.Random(0)
    sizes = Footprint((1600 * 10**6,) * 126, 2 * 10**9, 2 * 10**9, 0, CacheShape(4096, 65536))
    swarm = grown([random_offer(sizes, chance, 0.03, 0.2) for _ in range(200)], chance, together=True)
    for wave in range(2):
        swarm.moves.clear()
        for peer in chance.sample(list(swarm.records), 20):
            del swarm.records[peer]
            swarm.add(f"{peer}-{wave}", random_offer(sizes, chance, 0.03, 0.2))
        swarm.settle()
        assert swarm.complete()
        assert len(swarm.moves) <= 10
    assert not swarm.uncoverings


def test_only_the_peer_with_room_for_the_head_ends_the_model():
    sizes = replace(SIZES, embedding_bytes=BLOCK, head_bytes=5 * BLOCK)
    swarm = swarm_of(big=(offer(8, sizes=sizes), 0, 7), a=offer(5, sizes=sizes), b=offer(5, sizes=sizes))
    swarm.settle()
    assert swarm.complete()
    assert swarm.records["big"].spans[0].span.blocks == Blocks(9, 12)


def test_spans_leave_cache_for_a_long_context_when_the_swarm_has_the_memory():
    sizes = replace(SIZES, cache=CacheShape(BLOCK // 8192, 1))  # 8192 tokens weigh as much as a block
    tight = grown([offer(8, sizes=sizes)] * 2, random.Random(0))
    assert tight.seconds(2048) < tight.seconds(4096) == math.inf
    assert grown([offer(8, sizes=sizes)] * 3, random.Random(0), together=True).seconds(8192) < math.inf


def test_of_two_claims_on_one_gap_exactly_one_yields():
    swarm = swarm_of(a=offer(4), b=offer(4))
    for peer in "ab":
        swarm.claim(peer, Claim(Blocks(0, 4)))
    assert [swarm.ask(peer).blocks for peer in "ab"] == [Blocks(0, 4), Blocks(4, 8)]
    swarm.claim("b", Claim(Blocks(0, 4), "loading"))
    assert [swarm.ask(peer).blocks for peer in "ab"] == [Blocks(4, 8), Blocks(0, 4)]


def test_a_peer_leaves_its_blocks_only_to_one_that_really_serves_them():
    swarm = swarm_of(
        fast=(offer(12, 1e11), 0, 6),
        slow=(offer(6, movable=False), 6, 12),
        spare=(offer(6, movable=False), 0, 6),
    )
    assert swarm.ask("fast") == Move(Blocks(0, 12), "speed")
    spare = swarm.records["spare"]
    for unreliable in (
        replace(spare, spans=(), intent=Intent(offer(6, movable=False), Claim(Blocks(0, 6), "loading"))),
        replace(spare, spans=(replace(spare.spans[0], draining=True),)),
        replace(spare, spans=(replace(spare.spans[0], span=replace(spare.spans[0].span, max_length=3000)),)),
        replace(spare, intent=replace(spare.intent, paused=True)),
        replace(spare, intent=replace(spare.intent, stopping=True)),
    ):
        swarm.records["spare"] = unreliable
        assert swarm.ask("fast") is None


def test_a_small_gain_is_not_worth_a_move():
    def move_at(speed):
        fixed = offer(12, movable=False)
        return swarm_of(fixed=(fixed, 0, 12), spare=(fixed, 0, 12), other=(offer(12, speed), 0, 6)).ask(
            "other"
        )

    assert move_at(1.02e10) is None
    assert move_at(1.2e10) == Move(Blocks(0, 12), "speed")


def test_a_spare_goes_where_one_loss_would_stop_the_swarm():
    front, back = (offer(6, 1e11), 0, 6), (offer(6, 1e11), 6, 12)
    swarm = swarm_of(a=front, b=back, c=(offer(6), 0, 6), d=(offer(6), 0, 6))
    swarm.settle()
    assert swarm.moves == [Move(Blocks(6, 12), "spare")]


def test_peers_that_may_not_move_do_not():
    swarm = swarm_of(
        fixed=(offer(12, movable=False), 0, 6), paused=offer(12), entry=offer(12), tiny=offer(0.5)
    )
    intend(swarm, "paused", paused=True)
    intend(swarm, "entry", offer=None)
    assert [swarm.ask(peer) for peer in swarm.records] == [None] * 4


def test_blocks_on_disk_bind_a_folder_and_settle_a_tie_for_others():
    assert swarm_of(a=offer(12, on_disk=(Blocks(3, 7),), only_on_disk=True)).ask("a").blocks == Blocks(3, 7)
    assert swarm_of(a=offer(4, on_disk=(Blocks(8, 12),))).ask("a").blocks == Blocks(8, 12)
    for front, back in ("ab", "ba"):
        swarm = swarm_of(
            **{front: offer(6, on_disk=(Blocks(0, 6),)), back: offer(6, on_disk=(Blocks(6, 12),))}
        )
        assert swarm.ask(front).blocks == Blocks(0, 6)


@pytest.mark.parametrize("bystanders", [0, 12])
@pytest.mark.parametrize("movable", [True, False])
def test_a_gap_waits_for_a_download_only_if_no_spare_has_the_weights_on_disk(movable, bystanders):
    front, back, whole = (Blocks(0, 6),), (Blocks(6, 12),), (Blocks(0, 12),)
    others = {f"other{n}": (offer(6, 1e11), 0, 6) for n in range(1 + bystanders)}
    swarm = swarm_of(loader=offer(6, movable=movable), spare=(offer(6, on_disk=whole), 0, 6), **others)
    swarm.claim("loader", Claim(Blocks(6, 12), "Downloading"))
    assert [swarm.ask(peer) for peer in ("spare", "other0")] == [Move(Blocks(6, 12), "gap"), None]
    intend(swarm, "spare", offer=offer(6, on_disk=front))
    assert swarm.ask("spare") is None
    intend(swarm, "spare", offer=offer(6, on_disk=whole))
    intend(swarm, "loader", offer=offer(6, movable=movable, on_disk=back))
    assert swarm.ask("spare") is None


def test_a_peer_with_several_devices_takes_what_they_hold_together():
    (device,) = offer(5).devices
    assert swarm_of(a=replace(offer(5), devices=(device, device))).ask("a") == Move(Blocks(0, 10), "join")


@pytest.mark.parametrize("limit", [{"cache": 100}, {"max_length": 64}])
def test_peers_with_a_short_context_still_cover_the_model(limit):
    assert grown([offer(4, **limit), offer(4), offer(4, **limit)], random.Random(0)).complete()


def test_impossible_claims_and_offers_of_another_model_are_ignored():
    swarm = swarm_of(a=offer(4), b=offer(4, movable=False), c=offer(99, sizes=MODELS[0]))
    swarm.claim("b", Claim(Blocks(0, 99), "loading"))
    assert swarm.ask("a") == Move(Blocks(0, 4), "join")


@pytest.mark.parametrize("older_peer", [False, True])
def test_only_the_chosen_experts_count_for_speed_once_no_peer_is_too_old_for_that(older_peer):
    sparse = replace(SIZES, read_bytes=BLOCK // 10_000)
    held = offer(TOTAL, sizes=sparse)
    swarm = swarm_of(slow=(held, 0, TOTAL), fast=offer(4, speed=1e11, sizes=sparse))
    if older_peer:
        swarm.records["slow"] = replace(swarm.records["slow"], wire=1)
    members = moves._swarm_seen_by(swarm.records["fast"], list(swarm.records.values()), TOTAL).members
    assert {member.reads.block for member in members} == {BLOCK if older_peer else BLOCK // 10_000}


def beside_fixed_peers(cuts):
    spans = itertools.pairwise(cuts)
    return swarm_of(**{f"from{a}": (offer(b - a, 1e12, movable=False), a, b) for a, b in spans})


def test_a_spare_stands_in_for_a_whole_peer_rather_than_for_part_of_one():
    swarm = beside_fixed_peers([0, 5, 8, 12])
    swarm.add("spare", offer(3))
    assert swarm.ask("spare") == Move(Blocks(5, 8), "join")
    swarm.add("spare", offer(3), Blocks(0, 3))
    assert swarm.ask("spare") == Move(Blocks(5, 8), "spare")


@seeded(25)
@given(chances)
def test_spares_settle_beside_older_ones_that_count_only_blocks(chance):
    swarm = beside_fixed_peers([0, *sorted(chance.sample(range(1, TOTAL), 3)), TOTAL])
    older = {f"spare{n}" for n in range(4) if chance.random() < 0.4}

    def ask(peer):
        with (
            mock.patch.object(SingleLosses, "relief", lambda *_: Relief()) if peer in older else nullcontext()
        ):
            return Swarm.ask(swarm, peer)

    swarm.ask = ask
    for n in range(4):
        swarm.add(f"spare{n}", offer(chance.randint(2, 5)))
        swarm.settle()
    assert len(swarm.moves) <= 4 and not swarm.uncoverings
