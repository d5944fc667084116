import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from peerd.engine.sampler import candidates, sample, uniform
from peerd.protocol.model import Ban, Sampling

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
seeds = st.integers(-(2**63), 2**64 - 1)
any_logits = arrays(
    np.float32, st.integers(1, 600), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)
)
positive = st.floats(min_value=0, exclude_min=True, allow_infinity=False)


def chances(logits, sampling, tokens):
    ids, weights = candidates(logits, sampling, tokens, len(tokens))
    result = np.zeros(len(logits))
    result[slice(None) if ids is None else ids] = weights / weights.sum()
    return result


@seeded
@given(
    st.integers(0, 1000),
    st.builds(
        Sampling,
        temperature=st.floats(0.2, 3),
        top_k=st.sampled_from([0, 1, 5, 200, 5000]),
        top_p=st.just(1.0) | st.floats(0.01, 0.999),
        min_p=st.just(0.0) | st.floats(0.001, 0.9),
        repetition_penalty=st.just(1.0) | st.floats(0.5, 2),
        typical_p=st.just(1.0) | st.floats(0.05, 0.99),
    ),
)
def test_chances_are_those_of_transformers(case, sampling):
    random = np.random.default_rng(case)
    logits = random.standard_normal(1000, np.float32) * 3
    tokens = random.integers(1000, size=300).tolist()
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or 1000),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
            *([transformers.TypicalLogitsWarper(sampling.typical_p)] if sampling.typical_p < 1 else []),
        ]
    )
    expected = processors(torch.tensor([tokens]), torch.tensor(logits).double()[None]).softmax(-1)[0]
    np.testing.assert_allclose(chances(logits, sampling, tokens), expected, rtol=1e-5, atol=1e-200)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@seeded
@given(
    any_logits,
    st.builds(
        Sampling,
        temperature=st.just(0.0) | positive,
        top_k=st.integers(0, 2**63),
        top_p=st.floats(0, 1),
        min_p=st.floats(0, 1),
        repetition_penalty=positive,
        seed=seeds,
    ),
)
def test_extreme_values_give_a_possible_token_and_change_nothing(logits, sampling):
    tokens, before = list(range(0, len(logits), 2)), logits.copy()
    token = sample(logits, sampling, tokens, len(tokens))
    assert chances(logits, sampling, tokens)[token] > 0
    assert sample(logits, sampling, tokens, len(tokens)) == token
    assert (logits == before).all()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"top_k": 1},
        {"min_p": 1},
        {"temperature": 1e30, "top_p": 1e-9},
    ],
    ids=str,
)
def test_the_narrowest_settings_pick_the_best_token(options):
    logits = np.random.default_rng(0).standard_normal(5000, np.float32)
    assert {sample(logits, Sampling(seed=seed, **options), [], 0) for seed in range(20)} == {logits.argmax()}


def test_greedy_obeys_the_repetition_penalty_of_earlier_tokens_only():
    sampling = Sampling(temperature=0, repetition_penalty=2)
    assert sample(np.array([3, 2], np.float32), sampling, [0, 1], 1) == 1


def test_draws_follow_the_chances_over_seeds_and_over_positions():
    ids, expected = [0, 255, 256, 999], [0.1, 0.2, 0.3, 0.4]
    logits = np.full(1000, -1e9, np.float32)
    logits[ids] = np.log(expected)
    by_seed = [sample(logits, Sampling(seed=seed), [], 0) for seed in range(-1500, 1500)]
    by_position = [sample(logits, Sampling(), [], position) for position in range(3000)]
    for draws in (by_seed, by_position):
        assert set(draws) == set(ids)
        np.testing.assert_allclose(np.bincount(draws)[ids] / 3000, expected, atol=0.03)


def test_randomness_is_pinned_so_that_peers_of_different_releases_agree():
    assert uniform(42, 7) == 0.8614033402518925


@pytest.mark.parametrize(("window", "best"), [(0, 0), (1, 1), (2, 2), (3, 3), (100, 3), (None, 3)])
def test_the_repetition_penalty_counts_only_its_window(window, best):
    sampling = Sampling(temperature=0, repetition_penalty=10, repetition_window=window)
    assert sample(np.float32([5, 4, 3, 2]), sampling, [2, 1, 0, 3], 3) == best


def test_a_ban_holds_where_it_says_unless_a_grammar_leaves_nothing_else():
    bans = (Ban((0, 99)), Ban((1,), within=2), Ban((1,), after=(3, 2)))
    sampling, logits = Sampling(temperature=0, answer_start=1, bans=bans), np.float32([5, 4, 3, 2])
    tokens = [2, 2, 2, 3, 2]
    assert [sample(logits, sampling, tokens, position) for position in range(1, 6)] == [2, 2, 1, 1, 2]
    assert [sample(logits, sampling, tokens, 1, np.array(ids)) for ids in ([0, 3], [0])] == [3, 0]
