"""Past a sliding window too, and with biases and head norms, a token's logits always have the same bits."""

from itertools import cycle

import numpy as np
import pytest

from peerd.engine import native
from peerd.engine.backend import Segment
from peerd.protocol.model import Blocks
from tests.engine.native.models import (
    FORMATS,
    QWEN2_WITH_A_WINDOW,
    QWEN3_WITH_EVERYTHING,
    WHOLE,
    RandomWeights,
    assert_same_bits,
    load,
    logits_of,
    some_ids,
    step,
)

IDS = some_ids(800)  # so that a window of more than a chunk leaves whole chunks behind
FAMILIES = {"qwen2": QWEN2_WITH_A_WINDOW, "qwen3": QWEN3_WITH_EVERYTHING}


@pytest.fixture(scope="module", params=FAMILIES)
def weights(request):
    return RandomWeights(**FAMILIES[request.param])


@pytest.fixture(scope="module", params=FORMATS)
def formats(request):
    return FORMATS[request.param]


@pytest.fixture(scope="module")
def expected(weights, formats):
    return logits_of(load(weights, threads=1, formats=formats), IDS)


@pytest.mark.parametrize("variant", native.variants())
def test_variants_and_chunks(weights, formats, expected, variant):
    backend = load(weights, variant=variant, formats=formats)
    state, logits, sizes = backend.new_state(WHOLE), [], cycle([1, 1, 2, 7, 16, 29])
    while (position := len(logits)) < len(IDS):
        logits.extend(backend.logits(step(backend, state, position, IDS[position : position + next(sizes)])))
    assert_same_bits(np.array(logits), expected)


def test_splits(weights, formats, expected):
    hidden = None
    for blocks in (Blocks(0, 1), Blocks(1, 2), Blocks(2, 3)):
        backend = load(weights, blocks, formats=formats)
        hidden = step(backend, backend.new_state(blocks), 0, IDS, hidden)
    assert_same_bits(backend.logits(hidden), expected)


def test_a_batch_of_copied_prefixes_whose_windows_cross_chunks(weights, formats, expected):
    backend = load(weights, threads=4, formats=formats)
    source = backend.new_state(WHOLE)
    step(backend, source, 0, IDS)
    spans, batch = [(3, 4), (270, 282), (505, 521), (765, 775)], []
    for start, end in spans:
        batch.append(Segment(backend.new_state(WHOLE), start, IDS[start:end], None))
        backend.copy_prefix(source, batch[-1].state, start)
    for hidden, (start, end) in zip(backend.forward(batch), spans, strict=True):
        assert_same_bits(backend.logits(hidden), expected[start:end])
