import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, CacheShape, Footprint
from peerd.protocol.placement import cache_budget, choose_blocks, refusal, spans_in
from peerd.protocol.records import Offer, Room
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


def offer_of(*memories, max_length=MAX_LENGTH, **more):
    return Offer(tuple(Room(SIZES, memory) for memory in memories), None, max_length, True, **more)


def test_rooms_fill_in_order_and_the_last_takes_what_fits_nowhere():
    assert spans_in(Blocks(1, 6), offer_of(3500, 10, 9000)) == {0: Blocks(1, 4), 2: Blocks(4, 6)}
    assert spans_in(Blocks(1, 3), offer_of(3500, 9000)) == {0: Blocks(1, 3)}
    assert spans_in(Blocks(1, 7), offer_of(3500, 1500)) == {0: Blocks(1, 4), 1: Blocks(4, 7)}


def test_a_room_keeps_cache_for_a_long_context_if_the_next_has_space():
    assert spans_in(Blocks(1, 7), offer_of(45000, 10**6, max_length=10**5))[0] == Blocks(1, 3)
    assert spans_in(Blocks(1, 7), offer_of(45000, max_length=10**5))[0] == Blocks(1, 7)


def test_a_refusal_names_the_smallest_block_and_the_way_out():
    assert "block 1 fits: it needs 1 KB" in str(refusal(offer_of(900)))
    assert "--memory" in str(refusal(offer_of(900)))
    assert "folder" in str(refusal(offer_of(10**6, only_on_disk=True)))
