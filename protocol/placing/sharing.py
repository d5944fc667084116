"""Shares a model's blocks among machines, so that the tightest of them has room for the most tokens."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import msgspec

from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.placing.placement import LEAST_CACHE_TOKENS, cache_budget

Split = list[Blocks | None]  # one for each machine; None if it holds nothing


class Share(msgspec.Struct, frozen=True):
    """What a peer takes when it is started with these blocks and its machine's memory."""

    blocks: Blocks
    weights_bytes: int
    cache_bytes: int
    tokens: int  # of all sessions together


def least_tokens(context: int) -> int:
    """The room without which a model does not count as fitting, as for a peer that chooses its blocks."""
    return min(context, LEAST_CACHE_TOKENS)


def memory_needed(footprint: Footprint, blocks: Blocks, tokens: int) -> int:
    return footprint.weights(blocks) + footprint.cache.size(blocks.count, tokens)


def share_of(footprint: Footprint, blocks: Blocks, memory: int, max_length: int) -> Share:
    cache, page = cache_budget(blocks, footprint, memory, None, max_length), footprint.cache.page
    lengths = range(page, cache // footprint.cache.output_bytes + 1, page)
    pages = bisect_left(lengths, True, key=lambda tokens: footprint.cache.size(blocks.count, tokens) > cache)
    return Share(blocks, footprint.weights(blocks), cache, pages * page)


def split_blocks(footprint: Footprint, memories: Sequence[int], tokens: int) -> Split | None:
    """None if the machines cannot hold the model with room for `tokens`. Their order is kept on a tie."""
    best = None
    for order in _orders(memories):
        if _fill(footprint, memories, order, tokens):
            most = _most_tokens(footprint, memories, order)
            best, tokens = _fill(footprint, memories, order, most), most + 1
    return best


def bytes_read(footprint: Footprint) -> int:
    """By one token, on its way through the whole model."""
    return sum(footprint.block_reads) + footprint.head_bytes


def missing_memory(footprint: Footprint, memories: Sequence[int], tokens: int) -> int:
    """The memory of the smallest further machine with which the model fits; 0 if it fits already."""

    def fits(extra: int) -> bool:
        machines = [*memories, extra]
        return any(_fill(footprint, machines, order, tokens) for order in _orders(machines))

    alone = memory_needed(footprint, Blocks(0, len(footprint.block_bytes)), tokens)
    return bisect_left(range(alone), True, key=fits)


def _orders(memories: Sequence[int]) -> Iterator[list[int]]:
    """The given order, then each choice of machines for the two ends, which also hold embedding and head."""
    machines = range(len(memories))
    yield list(machines)
    ends = {(memories[a], memories[b]): (a, b) for a in machines for b in machines if a != b}
    for first, last in ends.values():
        yield [first, *(machine for machine in machines if machine not in (first, last)), last]


def _most_tokens(footprint: Footprint, memories: Sequence[int], order: Sequence[int]) -> int:
    counts = range(1, max(memories) // footprint.cache.output_bytes + 1)
    return bisect_left(counts, True, key=lambda tokens: not _fill(footprint, memories, order, tokens))


def _fill(footprint: Footprint, memories: Sequence[int], order: Sequence[int], tokens: int) -> Split | None:
    """Each machine in turn takes all the blocks that fit."""
    split: Split = [None] * len(memories)
    start = 0
    for machine in order:
        if (end := _furthest_end(footprint, start, memories[machine], tokens)) > start:
            split[machine], start = Blocks(start, end), end
    return split if start == len(footprint.block_bytes) else None


def _furthest_end(footprint: Footprint, start: int, memory: int, tokens: int) -> int:
    ends = range(start + 1, len(footprint.block_bytes) + 1)
    return start + bisect_left(
        ends, True, key=lambda end: memory_needed(footprint, Blocks(start, end), tokens) > memory
    )
