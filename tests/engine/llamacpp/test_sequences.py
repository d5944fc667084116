"""Many sequences in one llama.cpp cache: batched, copied, rewound and dropped, as a span's ledger asks."""

import contextlib
import random

import numpy as np
import pytest

from peerd.engine.backend import Segment
from peerd.engine.llamacpp import costs
from peerd.engine.llamacpp.inside.context import Context
from peerd.protocol.engine import EngineLost
from peerd.protocol.span.ledger import CacheKey, Ledger
from tests.engine.llamacpp.architectures import MODELS, UNCUTTABLE, VOCABULARY, write
from tests.engine.llamacpp.driving import span_of, weights_of

pytestmark = pytest.mark.usefixtures("one_torch_thread")

KINDS = {
    "attention": MODELS["llama"],
    "windows": MODELS["gemma3"],
    "hybrid": MODELS["qwen35"],
    "recurrent": MODELS["mamba2"],
    "whole only": UNCUTTABLE["gemma4 with shared caches"][0],
}
# llama.cpp's cache is in 16 bits, and its sums depend on the batch. Another token is off by about 1.
ROUNDING = 0.03


@pytest.fixture(scope="module", params=KINDS)
def weights(request, tmp_path_factory):
    return weights_of(write(KINDS[request.param], tmp_path_factory.mktemp("model")))


def whole(weights, **options):
    return contextlib.closing(span_of(weights, 0, weights.block_count, **options))


def alone(backend, ids):
    return backend.forward([Segment(backend.new_state(backend.info.blocks), 0, ids, None)])[0]


def assert_close(got, expected):
    assert np.abs(got - expected).max() <= ROUNDING * np.abs(expected).max()


def some_ids(draw, count):
    return draw.choices(range(VOCABULARY), k=count)


def test_all_that_a_full_ledger_admits_runs_as_it_would_alone(weights):
    draw, reused, refused, running, earlier = random.Random(0), 0, 0, {}, [[]]
    sizes = costs.footprint(weights.contents, weights.block_count).cache
    budget = 4 * sizes.size(weights.block_count, 300)
    with whole(weights, cache_bytes=budget) as backend, whole(weights) as reference:
        key = CacheKey(backend.info.blocks, "")
        ledger = Ledger(budget, backend.info.cache, backend.new_state, rewinds=True)
        for _ in range(70):
            start = draw.choice(earlier)
            tokens = start[: draw.randint(len(start) // 2, len(start))] + some_ids(draw, draw.randint(1, 200))
            if reservation := ledger.reserve(key, tokens[:280], 300):
                slot, edit = reservation
                if edit and edit.source:
                    backend.copy_prefix(edit.source.cache, slot.cache, edit.length)
                elif edit:
                    backend.truncate(slot.cache, edit.length)
                running[slot], reused = tokens[:280], reused + len(slot.ids)
            refused += reservation is None
            reservation = edit = None

            segments = []
            for slot, tokens in running.items():
                position = max(0, min(len(slot.ids), len(tokens) - 1) - draw.choice([0, 0, 3]))
                slot.ids = tokens[: position + draw.choice([1, 1, 128])]
                segments.append(Segment(slot.cache, position, slot.ids[position:], None, prompt=len(tokens)))
            for slot, rows in zip(running, backend.forward(segments), strict=True):
                assert_close(rows, alone(reference, slot.ids)[-len(rows) :])
            for slot in [slot for slot in running if draw.random() < 0.15]:
                earlier.append(running.pop(slot))
                ledger.release(slot)
            segments = slot = None
    assert reused > 500 and refused > 5


def test_going_back_a_little_in_a_long_sequence_computes_little_again(weights, monkeypatch):
    ids, computed, run = some_ids(random.Random(1), 500), [], Context.run
    with whole(weights) as backend:
        expected, state = alone(backend, [*ids[:450], 7])[-1], backend.new_state(backend.info.blocks)
        for start in range(0, 500, 128):
            backend.forward([Segment(state, start, ids[start : start + 128], None, prompt=500)])
        monkeypatch.setattr(Context, "run", lambda *given: computed.append(len(given[3])) or run(*given))
        while backend.catch_up(state, 450, most=16):
            assert computed[-1] <= 16
        [rows] = backend.forward([Segment(state, 450, [7], None)])
    assert_close(rows[0], expected)
    assert sum(computed) in (1, 450 - 384 + 1)


def test_logits_are_the_same_with_their_batch_and_later(weights):
    with whole(weights) as backend:
        hidden = alone(backend, [3, 4, 5])
        at_once = backend.logits(hidden)
        alone(backend, [9])
        np.testing.assert_array_equal(backend.logits(hidden), at_once)
        assert backend.logits(np.tile(hidden, (30, 1))).shape == (90, at_once.shape[1])


@pytest.mark.parametrize("tokens", [40, 3000, 100_000])
def test_a_loaded_span_has_room_for_the_session_that_was_planned(weights, tokens):
    planned = costs.footprint(weights.contents, weights.block_count).cache.size(weights.block_count, tokens)
    with whole(weights, cache_bytes=planned) as backend:
        size = backend.info.cache.size
        assert size(weights.block_count, tokens) <= planned < size(weights.block_count, 2 * tokens + 100)
        assert size(1, tokens) == size(weights.block_count, tokens)


def test_values_that_are_not_finite_do_not_reach_later_sequences(tmp_path):
    with whole(weights_of(write(MODELS["llama"], tmp_path))) as backend:
        blocks, expected = backend.info.blocks, alone(backend, [3, 4])
        bystander, huge = backend.new_state(blocks), np.full((9, backend.width), np.inf, np.float32)
        backend.forward([Segment(bystander, 0, [3], None)])
        [rows] = backend.forward([Segment(backend.new_state(blocks), 0, [0] * 9, huge)])
        assert not np.isfinite(rows).any()
        with pytest.raises(EngineLost):
            backend.forward([Segment(bystander, 1, [4], None)])
        np.testing.assert_array_equal(alone(backend, [3, 4]), expected)
