from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol import limits
from peerd.protocol.span.batching import SHORT_STEP_TOKENS, Pace, share_turn
from tests.protocol.seeded import seeded

steps = st.lists(
    st.integers(0, SHORT_STEP_TOKENS) | st.integers(0, limits.STEP_TOKENS), min_size=1, max_size=60
)


@seeded()
@given(steps, st.integers(SHORT_STEP_TOKENS, limits.TURN_TOKENS))
def test_a_turn_is_bounded_and_advances_the_longest_waiter(needs, budget):
    shares = share_turn(needs, budget)
    assert shares[0] == min(needs[0], budget)
    assert sum(shares.values()) <= limits.TURN_TOKENS
    assert sum(share for index, share in shares.items() if needs[index] > SHORT_STEP_TOKENS) <= budget
    for index, share in shares.items():
        assert share == needs[index] if needs[index] <= SHORT_STEP_TOKENS else 0 < share <= needs[index]


def test_tokens_do_not_wait_behind_prompts():
    assert share_turn([128, 128, 1, 0, 1], 32) == {0: 32, 2: 1, 3: 0, 4: 1}


@seeded()
@given(st.lists(st.tuples(st.integers(0, 256), st.floats(0, 100).map(lambda s: round(s, 6)))))
def test_any_pace_leaves_prompts_a_share_of_the_turn(turns):
    pace = Pace()
    for tokens, seconds in turns:
        pace.record(tokens, tokens * 10, seconds)
    shared, alone = pace.prompt_tokens(10, shared=True), pace.prompt_tokens(10, shared=False)
    assert SHORT_STEP_TOKENS <= shared <= alone <= limits.TURN_TOKENS


def test_a_prompt_takes_shorter_turns_when_others_wait():
    pace = Pace()
    pace.record(100, 1000, 0.24)
    assert (pace.prompt_tokens(10, shared=True), pace.prompt_tokens(10, shared=False)) == (32, 208)
