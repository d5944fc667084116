import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import (
    AVOIDED,
    BUSY,
    Hop,
    longest_session,
    missing_blocks,
    plan_route,
    upstream_precision,
)
from tests.protocol.seeded import seeded
from tests.protocol.swarms import SHAPE, holder

TOTAL = 6
TOKENS = 4


def random_swarm(seed):
    """Caches that hold only part of their span are what makes routing hard, so most are like that."""
    dice = random.Random(seed)
    holders = []
    for peer in "abcd"[: dice.randint(2, 4)]:
        start = dice.choice([0, dice.randrange(TOTAL)])
        end = dice.choice([TOTAL, dice.randint(start + 1, TOTAL)])
        cache = dice.choice([1000, *range(2 * TOKENS, 7 * TOKENS, 3)])
        holders.append(holder(peer, start, end, cache, dice.choice([TOKENS - 1, *[9] * 9])))
    return holders


swarms = st.integers(0, 2**32).map(random_swarm)


def is_sound(route, tokens):
    spent = Counter()
    for owner, blocks in route:
        spent[owner] += SHAPE.size(blocks.count, tokens)
    return all(
        owner.span.blocks.covers(blocks)
        and owner.span.max_length >= tokens
        and spent[owner] <= owner.span.cache_bytes
        for owner, blocks in route
    )


def all_routes(holders, tokens, route=()):
    start = route[-1].blocks.end if route else 0
    if start == TOTAL:
        yield route
    for owner in holders:
        for end in range(start + 1, owner.span.blocks.end + 1):
            longer = (*route, Hop(owner, Blocks(start, end)))
            if not (route and route[-1].holder == owner) and is_sound(longer, tokens):
                yield from all_routes(holders, tokens, longer)


def layout(route):
    return [f"{hop.holder.peer} {hop.blocks}" for hop in route]


@seeded(500)
@given(swarms, st.sets(st.sampled_from("abcd")))
def test_the_route_is_sound_and_as_cheap_as_any_that_exists(holders, avoided):
    def cost(route):
        return sum(1 + AVOIDED * (hop.holder.peer in avoided) for hop in route)

    route = plan_route(holders, TOTAL, TOKENS, penalties=dict.fromkeys(avoided, AVOIDED))
    cheapest = min(map(cost, all_routes(holders, TOKENS)), default=None)
    assert (route and cost(route)) == cheapest
    if route:
        assert is_sound(route, TOKENS)
        assert [block for _, blocks in route for block in range(blocks.start, blocks.end)] == [*range(TOTAL)]


def test_a_small_cache_is_saved_for_the_blocks_that_nobody_else_holds():
    holders = [holder("a", 0, 10, cache=SHAPE.size(4, TOKENS)), holder("b", 0, 3), holder("c", 3, 6)]
    assert layout(plan_route(holders, 10, TOKENS)) == ["b 0:3", "c 3:6", "a 6:10"]


def test_many_peers_with_small_caches_share_the_blocks():
    holders = [holder(f"p{number}", 0, 80, cache=SHAPE.size(4, TOKENS)) for number in range(20)]
    assert len({hop.holder for hop in plan_route(holders, 80, TOKENS)}) == 20
    assert plan_route(holders[1:], 80, TOKENS) is None


def test_a_large_swarm_is_routed_on_few_legs_and_round_all_avoided_peers():
    holders = [holder(f"p{n}", n % 61, n % 61 + 20) for n in range(200)]
    assert len(plan_route(holders, 80, TOKENS)) <= 5
    avoided = {f"p{n}": AVOIDED for n in range(139)}
    assert not any(hop.holder.peer in avoided for hop in plan_route(holders, 80, TOKENS, penalties=avoided))


@seeded(200)
@given(swarms, st.integers(0, 5))
def test_survivors_keep_their_boundaries(holders, victim):
    previous = plan_route(holders, TOTAL, TOKENS) or [Hop(holder("whole", 0, TOTAL), Blocks(0, TOTAL))]
    lost = previous[victim % len(previous)].holder
    survivors = {hop for hop in previous if hop.holder != lost}
    live = [*(other for other in holders if other != lost), holder("spare", 0, TOTAL)]
    assert survivors <= set(plan_route(live, TOTAL, TOKENS, previous))


def test_a_replacement_of_the_same_precision_is_preferred_even_when_busy():
    previous = [Hop(holder("lost", 0, 6, precision="int8"), Blocks(0, 6))]
    holders = [holder("a", 0, 6), holder("b", 0, 6, precision="int8")]
    assert layout(plan_route(holders, 6, TOKENS, previous, {"b": BUSY})) == ["b 0:6"]


def test_an_avoided_peer_loses_its_leg_unless_it_is_the_only_holder():
    suspect = holder("a", 0, 6)
    previous, penalties = [Hop(suspect, Blocks(0, 6))], {"a": AVOIDED}
    assert plan_route([suspect], 6, TOKENS, previous, penalties) == previous
    assert layout(plan_route([suspect, holder("b", 0, 6)], 6, TOKENS, previous, penalties)) == ["b 0:6"]


@seeded(100)
@given(swarms, st.integers(1, 12))
def test_the_longest_session_is_the_longest_that_has_a_route(holders, at_most):
    possible = [tokens for tokens in range(1, at_most + 1) if any(all_routes(holders, tokens))]
    assert longest_session(holders, TOTAL, at_most) == max(possible, default=0)


@seeded()
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(1, 4)), max_size=5))
def test_missing_blocks_are_those_that_no_span_holds(shapes):
    spans = [Blocks(start, min(12, start + count)) for start, count in shapes]
    held = {block for span in spans for block in range(span.start, span.end)}
    gaps = missing_blocks(spans, 12)
    assert [block for gap in gaps for block in range(gap.start, gap.end)] == sorted({*range(12)} - held)
    assert all(gap.count and (gap.end in held or gap.end == 12) for gap in gaps)


@pytest.mark.parametrize(("second", "same"), [("fp32", True), ("int8", False)])
def test_upstream_precision_names_the_arithmetic_and_not_the_split(second, same):
    whole = [Hop(holder("a", 0, 6), Blocks(0, 6))]
    split = [Hop(holder("a", 0, 6), Blocks(0, 2)), Hop(holder("b", 0, 6, precision=second), Blocks(2, 6))]
    assert (upstream_precision(whole) == upstream_precision(split)) == same
