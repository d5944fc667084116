import itertools

import pytest

from peerd.protocol.span.leg_state import TRANSITIONS, LegEvent, LegState, next_state


def lives(state=LegState.OPEN, length=7):
    """Every legal order of events, with the state that it ends in."""
    yield (), state
    for event, after in TRANSITIONS[state].items() if length else ():
        yield from (((event, *rest), end) for rest, end in lives(after, length - 1))


def test_no_life_runs_after_a_halt_or_closes_under_the_engine():
    for events, _ in lives():
        assert LegEvent.START not in itertools.dropwhile(lambda event: event != LegEvent.HALT, events)
        if LegEvent.CLOSE in events and LegEvent.START in events:
            last_start = len(events) - events[::-1].index(LegEvent.START)
            assert LegEvent.RETURN in events[last_start : events.index(LegEvent.CLOSE)]


@pytest.mark.parametrize("state", LegState)
def test_a_leg_can_always_be_halted_and_then_closed(state):
    assert LegState.CLOSED in [end for _, end in lives(next_state(state, LegEvent.HALT), 2)]


def test_an_illegal_event_names_itself():
    with pytest.raises(AssertionError, match="HALTING cannot CLOSE"):
        next_state(LegState.HALTING, LegEvent.CLOSE)
