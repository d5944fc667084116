"""A cache with a recurrent state or a window goes back to any position, exactly, and mostly cheaply."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from peerd.engine.backend import Segment
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.layout import Layout
from peerd.engine.runner import Runner
from peerd.protocol import limits
from peerd.protocol.engine import Work
from peerd.protocol.model import Blocks, Sampling
from tests.engine.native.models import (
    CONFIG,
    EXACT,
    INT8,
    QWEN2_WITH_A_WINDOW,
    WHOLE,
    RandomWeights,
    assert_same_bits,
    load,
    some_ids,
    step,
)

HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
}
KINDS = {"recurrent": HYBRID, "windowed": QWEN2_WITH_A_WINDOW | {"sliding_window": 70}}
each_kind = pytest.mark.parametrize("kind", KINDS)
PROMPT, ANSWER = some_ids(2000), some_ids(1500, seed=1)
LITTLE = limits.STEP_TOKENS + 16


def backend_of(changes, formats=EXACT):
    weights, draw = RandomWeights(), np.random.default_rng(0)
    weights.config = CONFIG | changes
    for part in Layout(Architecture.of(weights.config)).parts(WHOLE):
        for slot in part.slots:
            values = draw.normal(0, 0.5 if len(slot.shape) == 1 else slot.shape[1] ** -0.5, slot.shape)
            # A state must be slow to decay, or a wrong one would soon look right.
            weights.tensors[slot.name] = (values - 6 * slot.name.endswith("A_log")).astype(np.float32)
    return load(weights, threads=1, formats=formats)


@functools.cache
def shared_backend(kind, formats=EXACT):
    return backend_of(KINDS[kind], formats)


def feed(backend, state, position, ids, prompt=0, size=limits.STEP_TOKENS):
    for start in range(0, len(ids), size):
        backend.forward([Segment(state, position + start, ids[start : start + size], None, prompt=prompt)])


def after_one_turn(backend):
    state = backend.new_state(WHOLE)
    feed(backend, state, 0, PROMPT, len(PROMPT))
    feed(backend, state, len(PROMPT), ANSWER, len(PROMPT), size=15)
    return state


def branch(backend, source, length):
    """A copy, and how many positions it must compute again."""
    backend.copy_prefix(source, state := backend.new_state(WHOLE), length)
    return state, backend.catch_up(state, length, most=0)


@each_kind
@pytest.mark.parametrize("formats", [EXACT, INT8], ids=["exact", "int8"])
@pytest.mark.parametrize("seed", range(2))
def test_no_history_of_steps_cuts_and_copies_changes_a_bit(kind, formats, seed):
    backend, draw = shared_backend(kind, formats), random.Random(seed)
    held = [(backend.new_state(WHOLE), some_ids(1300, seed))]
    feed(backend, held[0][0], 0, held[0][1], prompt=400)
    for round in range(40):
        state, ids = draw.choice(held)
        position = max(0, len(ids) - draw.randint(0, draw.choice([0, 3, 17, 70, 400, 1300])))
        fresh = some_ids(draw.choice([1, 2, 16, 17, 128, 200, 500]), round)
        if draw.random() < 0.3:
            source, state, ids = state, backend.new_state(WHOLE), list(ids)
            backend.copy_prefix(source, state, position)
            held = [held[-1], (state, ids)]
        del ids[position:]
        if draw.random() < 0.3:
            backend.truncate(state, position)
            backend.catch_up(state, position, most=draw.randint(0, 200))
            continue
        ids += fresh
        [actual] = backend.forward([Segment(state, position, fresh, None, prompt=draw.choice([0, len(ids)]))])
        assert_same_bits(actual, step(backend, backend.new_state(WHOLE), 0, ids)[position:])


@each_kind
def test_a_rejected_guess_is_taken_back_without_a_replay(kind):
    backend = shared_backend(kind)
    expected = step(backend, backend.new_state(WHOLE), 0, PROMPT)
    feed(backend, state := backend.new_state(WHOLE), 0, PROMPT[:1000])
    position = 1000
    for right in [*range(1, limits.GUESSES + 2)] * 2:
        assert backend.catch_up(state, position, most=0) == 0
        ids = (PROMPT[position : position + right] + ANSWER)[: limits.GUESSES + 1]
        assert_same_bits(step(backend, state, position, ids)[:right], expected[position : position + right])
        position += right


@each_kind
@pytest.mark.parametrize("shared", [1996, 2000, 3450, 3500], ids=["cue", "answer", "answer's end", "nothing"])
def test_a_second_turn_replays_little_whatever_the_template_rewrites(kind, shared):
    backend = shared_backend(kind)
    assert branch(backend, after_one_turn(backend), shared)[1] <= LITTLE


@each_kind
def test_an_agent_that_drops_its_reasoning_goes_back_to_the_users_last_message(kind):
    backend = shared_backend(kind)
    state, length = after_one_turn(backend), 1998
    for _ in range(2):
        state, lacking = branch(backend, state, length)
        assert lacking <= LITTLE
        message = length + 300
        for _ in range(5):  # each tool's result ends another prompt
            feed(backend, state, length, ANSWER[:600], prompt=length + 300)
            length += 600
        length = message - 2
    assert branch(backend, state, length)[1] <= LITTLE


@each_kind
def test_a_system_prompt_that_chats_share_is_replayed_only_once(kind):
    backend, replays = shared_backend(kind), []
    state = after_one_turn(backend)
    for shared in [903, 900, 905]:
        state, lacking = branch(backend, state, shared)
        replays.append(lacking)
        feed(backend, state, shared, PROMPT + ANSWER, prompt=2500)
    assert replays[0] > LITTLE >= max(replays[1:])


@each_kind
def test_a_long_replay_is_spread_over_calls_that_others_share(kind):
    backend, greedy = shared_backend(kind), Sampling(temperature=0)
    engine = Runner(backend, SimpleNamespace(context=4000, vocabulary=131, blocks=3), follow=None)
    behind, other, fresh = (engine.new_cache(WHOLE) for _ in range(3))
    for end in range(100, 2001, 100):
        engine.run([Work(behind, PROMPT[:end], end - 100)])
    tokens, calls = [*PROMPT[:600], 7], 0
    lacking = backend.catch_up(behind.state, 600, most=0)
    work = Work(behind, tokens, 600, outputs=1, samples=1, sampling=greedy, may_wait=True)
    while True:
        outcome, others = engine.run(
            [work, Work(other, ANSWER[: calls + 1], calls, samples=1, may_wait=True)]
        )
        assert len(others.sampled) == 1
        if not outcome.catching_up:
            break
        calls += 1
    assert calls == -(-lacking // limits.STEP_TOKENS) > 1
    assert [outcome] == engine.run([Work(fresh, tokens, 0, outputs=1, samples=1, sampling=greedy)])


@pytest.mark.parametrize(
    "changes",
    [
        HYBRID | {"linear_num_value_heads": 8, "linear_key_head_dim": 256, "linear_value_head_dim": 128},
        {"model_type": "mistral", "sliding_window": 70, "num_key_value_heads": 6, "head_dim": 128},
    ],
    ids=KINDS,
)
def test_a_long_sequence_takes_about_what_it_reserves_and_no_more(changes):
    backend, blocks = backend_of(changes), Blocks(0, 3)
    feed(backend, backend.new_state(blocks), 0, PROMPT[:300], size=150)  # touches the kernel's own buffers
    before, state, most = psutil.Process().memory_info().rss, backend.new_state(blocks), 0
    for start in range(0, 2000, 125):
        feed(backend, state, start, PROMPT[start : start + 125], prompt=700)
        most = max(most, psutil.Process().memory_info().rss - before)
    shape = backend.info.cache
    reserved = shape.size(blocks.count, 2000) - shape.size(0, 2000)
    assert 0.6 * reserved < most < reserved + (1 << 20)
