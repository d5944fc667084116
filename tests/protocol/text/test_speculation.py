from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.span.batching import steps_per_turn
from peerd.protocol.text.speculation import DraftRecord, TextGuesser, TripCost
from tests.protocol.seeded import seeded


@seeded(300)
@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), max_size=40), st.integers(0, 40), st.integers(0, 15)
)
def test_a_guess_is_what_followed_the_same_two_tokens_before(tokens, known, most):
    guesser = TextGuesser(tokens[:known])
    for token in tokens[known:]:
        guesser.add(token)
    guesses, chances = guesser.guess(most)
    followers = {tokens[at + 2] for at in range(len(tokens) - 2) if tokens[at : at + 2] == tokens[-2:]}
    assert len(guesses) == len(chances) == (most if followers else 0)
    assert set(guesses[:1]) <= followers
    assert all(0 < chance < 1 for chance in chances)


def test_the_longest_match_beats_the_latest():
    assert TextGuesser([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4]).guess(2)[0] == [5, 9]


def test_a_text_that_misleads_lowers_the_odds():
    guesser = TextGuesser([1, 2, 3, 1, 2])
    (before,) = guesser.guess(1)[1]
    for token in range(10, 30):
        for each in (token, 1, 2):
            guesser.add(each)
    assert guesser.guess(1)[1][0] < before / 3


def test_more_guesses_go_out_when_they_are_likelier_cheaper_and_delay_fewer():
    def count(chance=0.7, per_guess=0.05, sharers=1, making=0):
        return TripCost(1, per_guess).best([chance] * 15, sharers, making)[1]

    assert count(chance=0.05) == count(per_guess=1) == count(making=1) == 0
    assert count(sharers=8) < count() < min(count(chance=0.9), count(per_guess=0.005))
    assert TripCost().best([0.9], 1) == (1, 0)


def test_a_draft_that_was_given_up_on_gets_another_try():
    cost, record = TripCost(1, 0.3), DraftRecord()
    for _ in range(50):
        record.score(sent=3, accepted=0)
    assert cost.best([record.odds.chance] * 4, 1)[1] == 0
    for _ in range(500):
        record.rest()
    assert cost.best([record.odds.chance] * 4, 1)[1] > 0


def test_each_machine_of_a_route_takes_its_share_of_the_sessions():
    assert [steps_per_turn([machines] * 9) for machines in (1, 2, 3, 20)] == [9, 5, 3, 1]
