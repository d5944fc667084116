import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.errors import Busy, TooLong
from peerd.protocol.routes.admission import (
    AdmissionQueue,
    Demand,
    Ticket,
    check_length,
    first_reservation,
    length_ceiling,
)
from tests.protocol.seeded import seeded
from tests.protocol.swarms import SHAPE, holder

demands = st.builds(
    Demand, st.integers(1, 10), st.none() | st.integers(0, 10), st.none() | st.integers(1, 30)
)


def admit(demand, context=1000, entry_limit=1000, peer_limit=1000, cache_tokens=1000):
    check_length(demand, context, entry_limit)
    holders = [holder("a", 0, 2), holder("b", 2, 4, SHAPE.size(2, cache_tokens), peer_limit)]
    return length_ceiling(demand, holders, 4, min(context, entry_limit))


@seeded(200)
@given(demands, st.tuples(*[st.sampled_from([-1, 0, 0, 1, 5, 9])] * 4))
def test_a_request_gets_all_that_it_asks_or_is_refused(demand, margins):
    prompt, new, max_length, _ = demand
    least = prompt + (1 if new is None else new)
    bounds = [max(1, (max_length or least) + margin) for margin in margins]
    if not least <= (max_length or least) <= min(bounds):
        with pytest.raises(TooLong):
            admit(demand, *bounds)
    else:
        assert admit(demand, *bounds) == (max_length or (min(bounds) if new is None else least))


@pytest.mark.parametrize(
    ("bound", "cause"),
    [
        ("context", "context"),
        ("entry_limit", "entry.*--max-length"),
        ("peer_limit", "--max-length on the peers"),
        ("cache_tokens", "--attn-cache-size"),
    ],
)
def test_a_refusal_gives_the_numbers_and_what_to_change(bound, cause):
    with pytest.raises(TooLong, match=cause) as refusal:
        admit(Demand(70, 30, None), **{bound: 99})
    assert all(number in refusal.value.message for number in ("70", "30", "100", "99"))


def test_only_a_request_without_a_limit_starts_with_a_small_reservation():
    assert first_reservation(Demand(10, None, None), 5000) == 10 + limits.FIRST_RESERVATION_TOKENS
    assert first_reservation(Demand(10, None, None), 20) == 20
    assert first_reservation(Demand(10, 4990, None), 5000) == 5000
    assert first_reservation(Demand(10, None, 5000), 5000) == 5000


@seeded()
@given(st.lists(st.tuples(st.booleans(), st.builds(Ticket, st.booleans(), st.integers(0, 4))), min_size=8))
def test_recovering_sessions_go_first_and_then_the_earliest(moves):
    queue, waiting = AdmissionQueue(), set()
    for joins, ticket in moves:
        (queue.join if joins else queue.leave)(ticket)
        (waiting.add if joins else waiting.discard)(ticket)
        recovering = [other for other in waiting if not other.new]
        first = min(recovering or waiting, key=lambda other: other.arrival, default=None)
        assert (len(queue), queue.first) == (len(waiting), first)
        assert all(queue.may_try(other) == (other == first) for other in waiting)
        assert queue.may_try(Ticket(True, 5)) == (not waiting)


def test_a_full_queue_refuses_only_newcomers():
    queue = AdmissionQueue()
    for arrival in range(limits.QUEUED_SESSIONS):
        queue.join(Ticket(True, arrival))
    with pytest.raises(Busy):
        queue.join(Ticket(True, 1000))
    queue.join(Ticket(True, 0))
    queue.join(Ticket(False, 1001))
    assert queue.first == Ticket(False, 1001)
