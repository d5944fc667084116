"""However a token is computed, its logits have the same bits."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from peerd.engine import native
from peerd.engine.backend import Segment
from peerd.protocol.model import Blocks
from tests.engine.native.models import (
    FORMATS,
    WHOLE,
    RandomWeights,
    assert_same_bits,
    load,
    logits_of,
    some_ids,
    step,
)

IDS = some_ids(530)  # past two chunks of attention
WEIGHTS = RandomWeights()
each_variant = pytest.mark.parametrize("variant", native.variants())


@pytest.fixture(scope="module", params=FORMATS)
def formats(request):
    return FORMATS[request.param]


@pytest.fixture(scope="module")
def expected(formats):
    return logits_of(load(WEIGHTS, threads=1, formats=formats), IDS)


@pytest.mark.parametrize("dtype", ["float16", "float32"])  # test_chunks covers bfloat16
def test_variants(formats, dtype):
    weights = RandomWeights(dtype, num_hidden_layers=1)
    best, *others = (
        logits_of(load(weights, variant=each, formats=formats), IDS) for each in native.variants()
    )
    for logits in others:
        assert_same_bits(logits, best)


@each_variant
@pytest.mark.parametrize("sizes", [[1], [2, 3, 4, 5, 6, 7, 8, 9, 13], [128]], ids=str)
def test_chunks(formats, expected, variant, sizes):
    backend = load(WEIGHTS, variant=variant, formats=formats)
    state, logits = backend.new_state(WHOLE), []
    while len(logits) < len(IDS):
        for size in sizes:
            position = len(logits)
            logits.extend(backend.logits(step(backend, state, position, IDS[position : position + size])))
    assert_same_bits(np.array(logits), expected)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_threads(formats, expected, threads):
    assert_same_bits(logits_of(load(WEIGHTS, threads=threads, formats=formats), IDS), expected)


@pytest.mark.parametrize("boundaries", [(0, 1, 3), (0, 2, 3), (0, 1, 2, 3)], ids=str)
def test_splits(formats, expected, boundaries):
    hidden = None
    for start, end in pairwise(boundaries):
        backend = load(WEIGHTS, Blocks(start, end), formats=formats)
        hidden = step(backend, backend.new_state(Blocks(start, end)), 0, IDS, hidden)
    assert_same_bits(backend.logits(hidden), expected)


def test_sequences_of_unequal_length_share_threads_by_chunks(formats, expected):
    backend = load(WEIGHTS, threads=3, formats=formats)
    spans, batch = [(3, 4), (254, 259), (511, 530)], []
    for start, end in spans:
        batch.append(Segment(backend.new_state(WHOLE), start, IDS[start:end], None))
        step(backend, batch[-1].state, 0, IDS[:start])
    for hidden, (start, end) in zip(backend.forward(batch), spans, strict=True):
        assert_same_bits(backend.logits(hidden), expected[start:end])


def test_a_ragged_batch_of_different_legs(formats):
    backend = load(WEIGHTS, formats=formats)
    legs = [(0, 3, 300, 1), (1, 2, 0, 200), (0, 2, 63, 2), (2, 3, 250, 9), (1, 3, 5, 1)]
    batch, alone = [], []
    for seed, (start, end, position, count) in enumerate(legs):
        ids, state = some_ids(position + count, seed), backend.new_state(Blocks(start, end))
        inputs = step(backend, backend.new_state(Blocks(0, start)), 0, ids) if start else None
        alone.append(step(backend, state, 0, ids, inputs)[position:])
        batch.append(Segment(state, position, ids[position:], inputs[position:] if start else None))
    for together, separate in zip(backend.forward(batch), alone, strict=True):
        assert_same_bits(together, separate)


@each_variant
def test_a_sequence_that_is_not_finite_harms_no_other(formats, expected, variant):
    backend = load(WEIGHTS, variant=variant, formats=formats)
    broken = Segment(backend.new_state(WHOLE), 0, IDS[:5], np.full((5, backend.width), np.nan, np.float32))
    bad, good = backend.forward([broken, Segment(backend.new_state(WHOLE), 0, IDS[:9], None)])
    assert np.isnan(backend.logits(bad)).all()
    assert_same_bits(backend.logits(good), expected[:9])
    assert_same_bits(backend.logits(step(backend, broken.state, 0, IDS[:2])), expected[:2])


def test_calls_from_several_threads(formats, expected):
    backend = load(WEIGHTS, formats=formats)
    with ThreadPoolExecutor(4) as pool:
        for logits in pool.map(lambda _: logits_of(backend, IDS), range(8)):
            assert_same_bits(logits, expected)
