import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.text.ring import Cost, Plan, Ring
from peerd.protocol.text.speculation import DraftRecord
from tests.protocol.seeded import seeded


def ring(legs=2, delay=0.01, per_guess=0.05, **fields):
    devices = [Cost(1 / legs, per_guess / legs) for _ in range(legs)]
    return Ring(range(legs), links=Cost(delay), devices=devices, **fields)


def test_more_guesses_go_out_when_they_are_likelier_cheaper_and_delay_fewer():
    def length(chance=0.7, per_guess=0.05, sharers=1, making=0):
        return ring(1, per_guess=per_guess).best([chance] * 16, sharers, making).length

    assert length(chance=0.05) == length(per_guess=1) == length(making=1) == 1
    assert length(sharers=8) < length() < min(length(chance=0.9), length(per_guess=0.005))
    assert Ring([0]).best([0.9], 1) == Plan()


def test_the_depth_fills_the_ring_of_a_stream_that_is_alone_and_mostly_right():
    def depth(ring, chance=0.98, sharers=1):
        return ring.best([chance] * 16, sharers).depth

    assert [depth(ring(legs)) for legs in (1, 2, 4, 20)] == [1, 2, 4, limits.WINDOW_STEPS]
    assert depth(ring(1, delay=3)) > 1
    assert depth(ring(), chance=0.3) == depth(ring(), sharers=2) == 1
    assert depth(ring(), chance=0.9) > depth(ring(replayed=64), chance=0.9)


def test_legs_of_one_device_add_up():
    measured = Ring([0, 1, 0])
    for _ in range(50):
        measured.record_work(1, [1, 2, 3])
        measured.record_work(5, [2, 4, 6])
    assert [cost.of(5) for cost in measured.devices] == pytest.approx([8, 4], rel=0.05)


@seeded(200)
@given(
    st.lists(st.tuples(st.integers(1, 16), st.lists(st.floats(0, 9), min_size=3, max_size=3)), max_size=4),
    st.lists(st.floats(0, 1), max_size=16),
    st.sampled_from([0, 0.1]),
    st.sampled_from([None, 0, 1]),
)
def test_any_measurements_give_a_plan_within_the_limits(trips, chances, making, draft_device):
    measured = Ring([0, 1], draft_device)
    for length, (delay, *work) in trips:
        measured.links.record(length, round(delay, 6))
        measured.record_work(length, [round(seconds, 6) for seconds in work])
    gain, length, depth = measured.best(chances, 1, making)
    assert gain >= 1
    assert 1 <= length <= 1 + min(len(chances), limits.GUESSES)
    assert 1 <= depth <= limits.WINDOW_STEPS


def test_a_draft_that_was_given_up_on_gets_another_try():
    costly, record = ring(1, per_guess=0.3), DraftRecord()
    for _ in range(50):
        record.odds.score(False)
    assert costly.best([record.odds.chance] * 4, 1) == Plan()
    for _ in range(500):
        record.rest()
    assert costly.best([record.odds.chance] * 4, 1).length > 1
