import itertools

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.model import Blocks, CacheShape
from peerd.protocol.routes.pipeline import BlockCost, Pipeline, ReadingForecast
from peerd.protocol.routes.reading_pace import ReadingPace, work_of
from peerd.protocol.routes.routing import Forecast, Holder, Hop, upstream_precision
from peerd.protocol.routes.spreading import Workload, spread
from peerd.protocol.wire.flow import is_short
from tests.protocol.routes.test_routing import layout
from tests.protocol.seeded import seeded
from tests.protocol.swarms import holder

TOTAL, WIDTH = 32, 960
DENSE, EXPERTS = BlockCost(2e-4, 6e-4), BlockCost(2e-4, 2e-2)


def wide(peer, start=0, end=TOTAL, host=None, divisible=True, **fields):
    span = msgspec.structs.replace(
        holder(peer, start, end, **fields).span, cache=CacheShape(1, 4 * WIDTH), divisible=divisible
    )
    return Holder(Contact(peer, (Address(host or peer, 1),)), span)


def reading(cost=DENSE, *, slowness=None, delay=0.001, rate=1e7):
    def block(name):
        return BlockCost(*(seconds * (slowness or {}).get(name[0], 1) for seconds in cost))

    return ReadingForecast(block, lambda sender, receiver: delay, lambda *_: rate)


def halves(**fields):
    return [Hop(wide("a", **fields), Blocks(0, 16)), Hop(wide("b", **fields), Blocks(16, 32))]


def sizes(hops, forecast, total=2000, known=None):
    ends = list(Pipeline(hops, dict(zip(hops, known or (), strict=False)), total, forecast).step_ends())
    return [end - start for start, end in itertools.pairwise([min(*(known or [0]), total - 1), *ends])]


@seeded(200)
@given(st.integers(1, 9000), st.tuples(*[st.integers(0, 3000)] * 2), st.floats(1e-5, 1), st.floats(0, 0.3))
def test_steps_cover_what_is_lacking_and_fit_any_peer(total, known, weights, delay):
    steps = sizes(halves(), reading(BlockCost(2e-4, weights), delay=delay), total, known)
    assert sum(steps) == total - min(*known, total - 1)
    assert all(0 < size <= limits.STEP_TOKENS for size in steps)
    assert not any(map(is_short, steps[:-1]))


def test_two_machines_get_short_steps_that_shrink_as_attention_grows():
    steps = sizes(halves(), reading())
    assert steps[0] < 80 and steps[0] >= 1.5 * steps[-2]
    whole = [Hop(wide("a"), Blocks(0, TOTAL))]
    alone, shared = (Pipeline(hops, {}, 2000, reading()) for hops in (whole, halves()))
    assert alone.seconds / shared.seconds > 1.92 > 1.88 > alone.seconds / shared.seconds_in(16)


@pytest.mark.parametrize(
    ("hops", "forecast", "known"),
    [
        pytest.param(halves(), reading(EXPERTS), None, id="experts"),
        pytest.param(halves(host="shared"), reading(), None, id="one machine"),
        pytest.param(halves(), reading(delay=1), None, id="a window must fill long links"),
        pytest.param(halves(), reading(), (2000, 0), id="a replay on one leg"),
    ],
)
def test_steps_stay_long_where_short_ones_gain_nothing(hops, forecast, known):
    assert len(sizes(hops, forecast, known=known)) < 2000 / 80


def test_the_pace_does_not_depend_on_the_position_and_leaves_out_the_head():
    pace = ReadingPace(WIDTH)
    pace.record([(range(1), 4)], 1, 9)
    pace.record([(range(at, at + 1), 4) for at in range(20)], 20, 9)
    assert pace.seconds_per_block is None
    pace.record([(range(1856, 1984), 4)], 0, 4 * 128 * 2e-3)
    assert pace.seconds_per_block == pytest.approx(1e-3)
    assert work_of(range(100), WIDTH) == pytest.approx(
        work_of(range(30), WIDTH) + work_of(range(30, 100), WIDTH)
    )


def spread_over(idle, forecast=None, *, plan=None, tokens=2000, new=256, cached=None):
    forecast, plan = forecast or reading(), plan or [Hop(wide("a"), Blocks(0, TOTAL))]
    decoding = Forecast({}, DENSE.weights, 4, forecast.delay, {})
    work = Workload(tokens, new, tokens + new, dict.fromkeys(plan, cached) if cached else {})
    return spread(plan, idle, work, decoding, forecast)


@pytest.mark.parametrize(("idle", "legs"), [("b", 2), ("bc", 2), ("bcd", 3)])
def test_the_last_idle_machine_stays_a_spare_unless_it_gains_much(idle, legs):
    assert len(spread_over([*map(wide, idle)])) == legs


def test_idle_machines_take_blocks_by_their_speed():
    assert layout(spread_over([wide("b")])) == ["a 0:16", "b 16:32"]
    assert layout(spread_over([wide("b")], reading(slowness={"b": 1.15}))) == ["a 0:16", "b 16:32"]
    assert layout(spread_over([wide("b")], reading(slowness={"b": 3}))) == ["b 0:8", "a 8:32"]
    assert layout(spread_over([wide("b", 0, 10)])) == ["b 0:10", "a 10:32"]
    spares = [wide("c", 0, 16), wide("d", 16, 32)]
    assert [len(spread_over(spares, plan=halves(), tokens=tokens)) for tokens in (2000, 9000)] == [2, 4]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"tokens": 200}, id="a short prompt"),
        pytest.param({"forecast": reading(delay=0.05)}, id="the answer would pay more"),
        pytest.param({"forecast": reading(rate=3e5)}, id="a narrow link"),
        pytest.param(
            {"tokens": 9000, "cached": 7300, "idle": [*map(wide, "bcdefgh")]}, id="maybe all cached"
        ),
        pytest.param({"idle": [wide("b", host="a")]}, id="the same machine"),
        pytest.param({"idle": [wide("b", precision="int8")]}, id="other arithmetic"),
        pytest.param({"idle": [wide("b", max_length=2100)]}, id="a lower limit"),
        pytest.param({"idle": [wide("b", divisible=False)]}, id="a helper that runs only whole"),
        pytest.param({"plan": [Hop(wide("a", divisible=False), Blocks(0, TOTAL))]}, id="a whole model"),
    ],
)
def test_a_route_stays_as_it_is(case):
    assert layout(spread_over(**{"idle": [wide("b")]} | case)) == ["a 0:32"]


spans = st.lists(st.integers(0, TOTAL), min_size=2, max_size=2, unique=True).map(sorted)
helpers = st.tuples(spans, st.integers(0, 40), st.sampled_from(["fp32", "fp32", "int8"]), st.floats(0.2, 5))


@seeded(100)
@given(st.lists(helpers, max_size=10))
def test_any_spread_route_is_sound(offers):
    idle = [
        wide(f"p{n}", *span, cache=2256 * (4 * WIDTH + room), precision=precision)
        for n, (span, room, precision, _) in enumerate(offers)
    ]
    route = spread_over(idle, reading(slowness={f"p{n}": offer[-1] for n, offer in enumerate(offers)}))
    assert [hop.blocks.start for hop in route] + [TOTAL] == [0] + [hop.blocks.end for hop in route]
    assert upstream_precision(route) == "fp32<32" and len({hop.holder for hop in route}) == len(route)
    for (_, span), blocks in route:
        assert span.blocks.covers(blocks) and span.cache.size(blocks.count, 2256) <= span.cache_bytes
