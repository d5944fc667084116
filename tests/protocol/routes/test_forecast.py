import itertools
import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.membership.records import DeviceOffer, Intent, Offer, PeerRecord, SpanLoad
from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.routes.forecast import Distances, Forecaster
from peerd.protocol.routes.prefixes import Prefixes
from peerd.protocol.routes.routing import Hop, holders_of, plan_route
from tests.protocol.routes.test_routing import TOKENS, TOTAL, all_routes, layout
from tests.protocol.seeded import seeded
from tests.protocol.swarms import SHAPE, holder


def record(peer, start=0, end=TOTAL, *, measured=None, offered=None, head=0, **fields):
    contact, span = holder(peer, start, end)
    if offered:
        device = DeviceOffer(Footprint((100,) * TOTAL, 0, 100 * head, 0, SHAPE), 10**9, 100 / offered)
        fields["intent"] = Intent(Offer((device,), None, 100, True))
    return PeerRecord(contact, 1, "model", "1", 60, (SpanLoad(span, seconds_per_block=measured),), **fields)


def planned(records, after=0):
    forecaster = Forecaster("entry", TOTAL, Counter())
    forecaster.see([record("entry"), *records], 0)
    forecast = forecaster.forecast({}, 1, after)
    return plan_route(holders_of(records), TOTAL, TOKENS, forecast=forecast), forecast


@seeded(60)
@given(st.integers(0, 2**32))
def test_the_route_is_about_as_fast_as_any(seed):
    dice = random.Random(seed)
    spans = [(0, TOTAL), *(sorted(dice.sample(range(TOTAL + 1), 2)) for _ in range(3))]
    records = [
        record(
            peer,
            *span,
            measured=dice.uniform(0.001, 0.02),
            round_trips={other: dice.uniform(0, 0.03) for other in dice.sample([*"abcd", "entry"], 3)},
        )
        for peer, span in zip("abcd", spans, strict=True)
    ]
    route, forecast = planned(records)

    def seconds(hops):
        ring = itertools.pairwise([None, *(hop.holder.peer for hop in hops), None])
        compute = sum(hop.blocks.count * forecast.block[hop.holder.name] for hop in hops)
        return compute + sum(itertools.starmap(forecast.link, ring))

    assert seconds(route) <= 1.1 * min(map(seconds, all_routes(holders_of(records), TOKENS)))


def test_a_near_peer_beats_a_faster_one_far_away():
    near = record("near", measured=0.002, round_trips={"entry": 0.001})
    for trip, best in [(0.05, "near"), (0.002, "far")]:
        route, _ = planned([near, record("far", measured=0.001, round_trips={"entry": trip})])
        assert layout(route) == [f"{best} 0:6"]


def test_an_offer_is_judged_by_how_other_offers_turned_out():
    incumbent = record("a", measured=0.01, offered=0.001)
    assert layout(planned([incumbent, record("b", offered=0.002)])[0]) == ["a 0:6"]
    assert layout(planned([incumbent, record("b", offered=0.0005)])[0]) == ["b 0:6"]


def test_the_head_is_not_held_against_a_short_tail():
    whole = record("a", measured=0.02, offered=0.01, head=6)
    tail = record("b", 5, 6, measured=0.035, offered=0.005, head=6)
    assert layout(planned([whole, tail])[0]) == ["a 0:5", "b 5:6"]


def test_a_peer_once_measured_slow_is_tried_again():
    records = [record("a", measured=0.002, offered=0.002), record("b", measured=0.05, offered=0.001)]
    assert [layout(planned(records, after)[0]) for after in (10, 1000)] == [["a 0:6"], ["b 0:6"]]


def test_a_hop_between_peers_that_cannot_be_dialled_goes_through_the_entry():
    hidden = [record(peer, inbound=False, round_trips={"entry": 0.1}) for peer in "ab"]
    link = Distances([record("entry"), *hidden], "entry")
    assert link("a", "b") == link("a", None) + link(None, "b") > 0.1


def test_prefixes_are_matched_to_within_a_fifth_and_the_oldest_forgotten(monkeypatch):
    monkeypatch.setattr(limits, "REMEMBERED_PREFIXES", 30)
    prefixes, hop, tokens = Prefixes(), Hop(holder("a", 0, 6), Blocks(0, 6)), [*range(1000)]
    prefixes.remember(tokens, [hop])
    assert 400 <= prefixes.cached(tokens[:500] + tokens)[hop] <= 500
    for first in (1, 2):
        prefixes.remember([first, *tokens], [hop])
    assert prefixes.cached(tokens) == {}
