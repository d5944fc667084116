import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.span.batching import steps_per_turn
from peerd.protocol.text.speculation import TextGuesser
from tests.protocol.seeded import seeded


@seeded(300)
@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), max_size=40), st.integers(0, 40), st.integers(0, 15)
)
def test_a_guess_is_what_followed_the_same_tokens_before(tokens, known, most):
    guesser = TextGuesser(tokens[:known])
    for token in tokens[known:]:
        guesser.add(token)
    guesses, chances = guesser.guess(most), guesser.chances(most)

    def followers(length):
        ends = range(length, len(tokens))
        return {tokens[end] for end in ends if tokens[end - length : end] == tokens[-length:]}

    assert len(guesses) == len(chances) in ([most] if followers(2) else [0, most])
    assert set(guesses[:1]) <= followers(1)
    assert all(0 < chance < 1 for chance in chances)


def test_the_longest_match_beats_the_latest():
    assert TextGuesser([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4]).guess(2) == [5, 9]


@pytest.mark.parametrize("earlier", [0, 40_000])
@pytest.mark.parametrize("edit", [[], [7], [7, 8, 9]])
def test_a_copy_resumes_one_token_after_an_edit(edit, earlier):
    text = list(range(100, 140))
    guesser = TextGuesser([0] * earlier + text)
    for token in [*text[:20], *edit, text[22]]:
        guesser.add(token)
    assert guesser.guess(3) == text[23:26]


def test_a_text_that_misleads_lowers_the_odds():
    guesser = TextGuesser([1, 2, 3, 1, 2])
    (before,) = guesser.chances(1)
    for token in range(10, 30):
        for each in (token, 1, 2):
            guesser.add(each)
    assert guesser.chances(1)[0] < before / 3


def test_each_machine_of_a_route_takes_its_share_of_the_sessions():
    assert [steps_per_turn([machines] * 9) for machines in (1, 2, 3, 20)] == [9, 5, 3, 1]
