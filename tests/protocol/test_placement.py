import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, CacheShape, Footprint
from peerd.protocol.placement import cache_budget, choose_blocks
from tests.protocol.seeded import seeded

SIZES = Footprint((1000,) * 8, 500, 500, 500, CacheShape(block_bytes=2, output_bytes=1))
MAX_LENGTH = 50
spans = st.sets(st.integers(0, 8), min_size=2, max_size=2).map(lambda ends: Blocks(*sorted(ends)))


@seeded(200)
@given(st.lists(spans, max_size=4), st.integers(2000, 11000), st.none() | st.integers(20, 500))
def test_a_peer_takes_all_that_fits_of_the_first_scarcest_run(held, memory, cache):
    holders = [sum(span.covers(Blocks(block, block + 1)) for span in held) for block in range(8)]
    blocks = choose_blocks(held, SIZES, memory, cache, MAX_LENGTH)
    assert blocks.start == holders.index(min(holders))
    assert set(holders[blocks.start : blocks.end]) == {min(holders)}
    budget = cache_budget(blocks, SIZES, memory, cache, MAX_LENGTH)
    assert SIZES.weights(blocks) + budget <= memory
    assert budget == cache if cache else budget >= SIZES.cache.size(blocks.count, MAX_LENGTH)
    if blocks.end < 8 and holders[blocks.end] == min(holders):
        more = Blocks(blocks.start, blocks.end + 1)
        assert SIZES.weights(more) + (cache or SIZES.cache.size(more.count, MAX_LENGTH)) > memory


def test_too_little_memory_names_the_option():
    with pytest.raises(SetupError, match=r"block 0.*--memory"):
        choose_blocks([], SIZES, 1500, None, MAX_LENGTH)
    with pytest.raises(SetupError, match=r"blocks 0:8.*--memory"):
        cache_budget(Blocks(0, 8), SIZES, 8000, None, MAX_LENGTH)


def test_a_cache_must_hold_a_token_of_every_block():
    one_token = SIZES.cache.size(8, 1)
    assert cache_budget(Blocks(0, 8), SIZES, 10**6, one_token, MAX_LENGTH) == one_token
    with pytest.raises(SetupError, match="--attn-cache-size"):
        cache_budget(Blocks(0, 8), SIZES, 10**6, one_token - 1, MAX_LENGTH)
