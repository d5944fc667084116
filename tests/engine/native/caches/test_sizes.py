"""What is reserved for blocks that differ is close to what they take, and never less."""

import itertools

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerd.engine import native
from peerd.engine.native.caches.sizes import BlockState, CacheSizes
from peerd.engine.native.config_keys import LARGEST_SIZE
from peerd.engine.rewinding.snapshots import INTERVAL
from peerd.protocol.model import CacheShape
from tests.engine.native.models import CONFIG, INT8
from tests.protocol.seeded import seeded

PAGE = 64
BLOCKS = st.one_of(
    st.builds(BlockState, st.sampled_from([10, 30]), st.sampled_from([5, 200, LARGEST_SIZE]), st.just(0)),
    st.builds(BlockState, st.just(0), st.just(LARGEST_SIZE), st.sampled_from([1000, 7000])),
)


class ReleasedShape(msgspec.Struct):
    """All that an entry of the last release knows."""

    block_bytes: int
    output_bytes: int
    page: int = 1
    state_bytes: int = 0


def taken(sizes, start, end, tokens):
    snapshots, window, pages = sizes.keeping(start, end)
    positions = -(-tokens // PAGE) * PAGE
    total = positions * sizes.row_bytes * (2 if snapshots else 1)
    for block in sizes.blocks[start:end]:
        total += block.position_bytes * (
            min(positions, pages * PAGE) if block.window <= window else positions
        )
        total += block.recurrent_bytes * (1 + min(snapshots, tokens // INTERVAL))
    return total


@seeded()
@given(st.lists(BLOCKS, min_size=1, max_size=9), st.sampled_from([4, 25, 100]), st.integers(1, 3000))
def test_any_leg_fits_what_it_reserves_and_an_older_entry_expects_no_less(blocks, row_bytes, tokens):
    sizes = CacheSizes(blocks, row_bytes, PAGE)
    shape = sizes.shape()
    released = CacheShape(
        **msgspec.structs.asdict(msgspec.convert(msgspec.to_builtins(shape), ReleasedShape))
    )
    for start, end in itertools.combinations(range(len(blocks) + 1), 2):
        reserved = shape.size(end - start, tokens)
        assert taken(sizes, start, end, tokens) <= reserved <= released.size(end - start, tokens)
        assert shape.size(end - start - 1, tokens) <= reserved <= shape.size(end - start, tokens + PAGE)


@pytest.mark.parametrize(
    "blocks",
    [
        [*[BlockState(0, LARGEST_SIZE, 2_700_000)] * 3, BlockState(2064, LARGEST_SIZE, 0)] * 10,
        ([*[BlockState(8320, 1024, 0)] * 5, BlockState(8320, LARGEST_SIZE, 0)] * 11)[:62],
    ],
    ids=["hybrid", "local and global"],
)
def test_a_regular_pattern_reserves_little_more_than_it_takes(blocks):
    sizes = CacheSizes(blocks, 8192, PAGE)
    for end in (12, 20, len(blocks)):
        assert sizes.shape().size(end, 30_000) < 1.2 * taken(sizes, 0, end, 30_000)


def test_a_window_reserves_only_its_inputs_and_outputs_for_further_positions():
    config = CONFIG | {"model_type": "mistral", "sliding_window": 100}
    shape = native.footprint(config, "bfloat16", INT8).cache
    assert shape.size(3, 12_800) - shape.size(3, 6400) == 6400 * 2 * shape.output_bytes


def test_blocks_that_are_alike_keep_their_plain_shape():
    assert native.footprint(CONFIG, "bfloat16").cache == CacheShape(2 * (24 + 32) * 4, 4 * 78, PAGE)
