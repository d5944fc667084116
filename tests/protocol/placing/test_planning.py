from itertools import combinations_with_replacement, pairwise, permutations

from hypothesis import given
from hypothesis import strategies as st

from peerd.protocol.model import Blocks, CacheShape, Footprint
from peerd.protocol.placing.placement import cache_budget
from peerd.protocol.placing.sharing import memory_needed, missing_memory, share_of, split_blocks
from tests.protocol.seeded import seeded


@st.composite
def footprints(draw):
    blocks = draw(st.lists(st.integers(300, 1500), min_size=1, max_size=6))
    table = draw(st.integers(0, 2000))
    cache = CacheShape(draw(st.integers(0, 4)), draw(st.integers(1, 3)), draw(st.sampled_from([1, 16])))
    return Footprint(tuple(blocks), table, table + 10, draw(st.sampled_from([0, table])), cache)


machines = st.lists(st.integers(1, 6000), min_size=1, max_size=3)
lengths = st.integers(1, 100)


def any_split_fits(sizes, memories, tokens):
    """Tries every order of the machines, and every set of cuts."""
    total = len(sizes.block_bytes)
    return any(
        all(
            start == end or memory_needed(sizes, Blocks(start, end), tokens) <= memory
            for (start, end), memory in zip(pairwise([0, *cuts, total]), order, strict=True)
        )
        for order in permutations(memories)
        for cuts in combinations_with_replacement(range(total + 1), len(memories) - 1)
    )


@seeded(300)
@given(footprints(), machines, lengths)
def test_a_plan_covers_the_model_with_the_most_room_that_any_split_has(sizes, memories, tokens):
    split = split_blocks(sizes, memories, tokens)
    assert (split is not None) == any_split_fits(sizes, memories, tokens)
    if split is not None:
        held = [(blocks, memory) for blocks, memory in zip(split, memories, strict=True) if blocks]
        covered = [block for blocks, _ in sorted(held) for block in range(blocks.start, blocks.end)]
        assert covered == list(range(len(sizes.block_bytes)))
        room = min(share_of(sizes, blocks, memory, 10**6).tokens for blocks, memory in held)
        assert room >= tokens
        assert not any_split_fits(sizes, memories, room + 1)


@seeded(200)
@given(footprints(), st.integers(1, 10**6), lengths)
def test_a_share_is_the_cache_that_the_peer_takes(sizes, spare, max_length):
    whole = Blocks(0, len(sizes.block_bytes))
    memory = memory_needed(sizes, whole, 1) + spare
    share = share_of(sizes, whole, memory, max_length)
    budget = cache_budget(whole, sizes, memory, None, max_length)
    assert (share.weights_bytes, share.cache_bytes) == (sizes.weights(whole), budget)
    assert (
        sizes.cache.size(whole.count, share.tokens)
        <= budget
        < sizes.cache.size(whole.count, share.tokens + 1)
    )


@seeded(200)
@given(footprints(), machines, lengths)
def test_the_missing_memory_is_just_enough(sizes, memories, tokens):
    missing = missing_memory(sizes, memories, tokens)
    assert split_blocks(sizes, [*memories, missing], tokens)
    assert missing == 0 or split_blocks(sizes, [*memories, missing - 1], tokens) is None


def test_equal_machines_keep_their_order():
    sizes = Footprint((1000,) * 6, 100, 100, 0, CacheShape(2, 1))
    assert split_blocks(sizes, [4000] * 3, 10) == [Blocks(0, 2), Blocks(2, 4), Blocks(4, 6)]
