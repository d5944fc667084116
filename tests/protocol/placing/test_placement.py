import pytest

from peerd.protocol.errors import SetupError
from peerd.protocol.membership.records import DeviceOffer, Offer
from peerd.protocol.model import Blocks, CacheShape, Footprint
from peerd.protocol.placing.placement import cache_budget, refusal, spans_in

SIZES = Footprint((1000,) * 8, 500, 500, 500, CacheShape(block_bytes=2, output_bytes=1))
MAX_LENGTH = 50


def test_too_little_memory_names_the_option():
    with pytest.raises(SetupError, match=r"blocks 0:8.*--memory"):
        cache_budget(Blocks(0, 8), SIZES, 8000, None, MAX_LENGTH)


def test_a_cache_must_hold_a_token_of_every_block():
    one_token = SIZES.cache.size(8, 1)
    assert cache_budget(Blocks(0, 8), SIZES, 10**6, one_token, MAX_LENGTH) == one_token
    with pytest.raises(SetupError, match="--attn-cache-size"):
        cache_budget(Blocks(0, 8), SIZES, 10**6, one_token - 1, MAX_LENGTH)


def offer_of(*memories, cache=None, max_length=MAX_LENGTH, **more):
    return Offer(tuple(DeviceOffer(SIZES, memory) for memory in memories), cache, max_length, True, **more)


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


def test_a_cache_size_that_leaves_no_room_for_the_weights_is_named():
    assert "--attn-cache-size" in str(refusal(offer_of(5000, cache=4500)))
    assert "--attn-cache-size" not in str(refusal(offer_of(900, cache=10)))
    with pytest.raises(SetupError, match="--attn-cache-size"):
        cache_budget(Blocks(1, 2), SIZES, 5000, 4500, MAX_LENGTH)
