"""Chooses a peer's blocks and the size of its cache."""

import itertools
from collections.abc import Sequence

from humanfriendly import format_size

from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, Footprint

# Unless told the cache's size, a peer leaves room for the first and takes up to the second.
_LEAST_CACHE_TOKENS = 2048
_USUAL_CACHE_TOKENS = 16384


def choose_blocks(
    held: Sequence[Blocks], footprint: Footprint, memory: int, cache: int | None, max_length: int
) -> Blocks:
    """As much as fits of the first run of blocks with the fewest holders: a gap, else a spare."""
    holders = [
        sum(span.start <= block < span.end for span in held) for block in range(len(footprint.block_bytes))
    ]
    start = holders.index(min(holders))
    run = len(list(itertools.takewhile(holders[start].__eq__, holders[start:])))
    for end in range(start + run, start, -1):
        blocks = Blocks(start, end)
        least = cache or footprint.cache.size(blocks.count, min(max_length, _LEAST_CACHE_TOKENS))
        if footprint.weights(blocks) + least <= memory:
            return blocks
    raise SetupError(
        f"not even block {start} fits: it needs {format_size(footprint.weights(blocks))} of weights and "
        f"{format_size(least)} of cache, and this peer may use {format_size(memory)}. "
        "Raise --memory, or use `--blocks none` to be only an entry."
    )


def cache_budget(
    blocks: Blocks, footprint: Footprint, memory: int, cache: int | None, max_length: int
) -> int:
    weights = footprint.weights(blocks)
    least = footprint.cache.size(blocks.count, 1)
    if cache is not None and cache < least:
        raise SetupError(
            f"--attn-cache-size {format_size(cache)} holds no token; it needs at least {format_size(least)}. "
            "A size without a unit is in bytes, so write it like 300MB."
        )
    if weights + (cache or least) > memory:
        raise SetupError(
            f"blocks {blocks} need {format_size(weights)} of weights and {format_size(cache or least)} of "
            f"cache, and this peer may use {format_size(memory)}. Take fewer --blocks, or raise --memory."
        )
    usual = footprint.cache.size(blocks.count, max(max_length, _USUAL_CACHE_TOKENS))
    return cache or min(usual, memory - weights)
