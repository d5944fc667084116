"""Rewinding, truncating and copying a cache, and the memory that it takes."""

import psutil
import pytest

from peerd.protocol.model import Blocks
from tests.engine.native.models import (
    EXACT,
    HALF_CACHE,
    WHOLE,
    RandomWeights,
    assert_same_bits,
    load,
    some_ids,
    step,
)

IDS, OTHER = some_ids(200), some_ids(200, seed=1)


@pytest.fixture(scope="module", params=[EXACT, HALF_CACHE], ids=["float32", "float16"])
def formats(request):
    return request.param


@pytest.fixture(scope="module")
def backend(formats):
    return load(RandomWeights(), formats=formats)


def filled(backend, ids):
    state = backend.new_state(WHOLE)
    return state, step(backend, state, 0, ids)


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 199])
def test_a_step_replaces_all_from_its_position_on(backend, length):
    state, _ = filled(backend, IDS)
    _, expected = filled(backend, IDS[:length] + OTHER[:3])
    assert_same_bits(step(backend, state, length, OTHER[:3]), expected[length:])
    with pytest.raises(ValueError, match="gap"):
        step(backend, state, length + 4, [1])


@pytest.mark.parametrize("length", [0, 64, 70])
def test_truncating_keeps_only_the_prefix(backend, length):
    state, expected = filled(backend, IDS)
    backend.truncate(state, length)
    backend.truncate(state, 1000)
    with pytest.raises(ValueError, match="gap"):
        step(backend, state, length + 1, [1])
    assert_same_bits(step(backend, state, length, IDS[length:]), expected[length:])


@pytest.mark.parametrize("length", [0, 64, 70])
def test_a_copy_goes_its_own_way(backend, length):
    source, original = filled(backend, IDS)
    target = backend.new_state(WHOLE)
    backend.copy_prefix(source, target, length)
    _, expected = filled(backend, IDS[:length] + OTHER)
    assert_same_bits(step(backend, target, length, OTHER), expected[length:])
    assert_same_bits(step(backend, source, 199, IDS[199:]), original[199:])


def test_memory_follows_the_length_as_reported(formats):
    backend = load(RandomWeights(num_hidden_layers=12, num_key_value_heads=6, head_dim=120), formats=formats)
    shape, blocks = backend.info.cache, Blocks(0, 12)
    source = backend.new_state(blocks)
    step(backend, source, 0, some_ids(640))
    before = psutil.Process().memory_info().rss

    def assert_holds(positions):
        grown = psutil.Process().memory_info().rss - before
        assert grown == pytest.approx(positions * blocks.count * shape.block_bytes, abs=1 << 20)

    state = backend.new_state(blocks)
    assert_holds(0)
    backend.copy_prefix(source, state, 640)
    assert_holds(640)
    backend.truncate(state, shape.page + 1)
    assert_holds(2 * shape.page)
    del state
    assert_holds(0)
