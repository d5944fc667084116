"""Chooses what stays in RAM when a span is larger than its GPU."""

from collections.abc import Sequence

from peerd.engine.llamacpp.costs import BlockCosts
from peerd.engine.llamacpp.messages import Offload
from peerd.engine.llamacpp.sizes import SPARE_CELLS


def plan_offload(
    device: str, room: int | None, blocks: Sequence[BlockCosts], head_bytes: int, cache_bytes: int
) -> Offload:
    """Experts go first, as a token reads few of them. Then whole blocks go, with their part of the cache."""
    if device == "cpu":
        return Offload()
    cells = [0 if block.window else block.cell for block in blocks]
    shares = cells if any(cells) else [1] * len(blocks)
    caches = [
        -(-cache_bytes * share // sum(shares)) + block.sequence + SPARE_CELLS * block.cell
        for block, share in zip(blocks, shares, strict=True)
    ]
    needed = head_bytes + sum(caches) + sum(block.weights for block in blocks)
    if room is not None and needed > room:  # For a prompt, a block's experts are copied to the device.
        needed += max(block.experts for block in blocks)
    moves = [block.experts for block in blocks]
    moves += [block.weights - block.experts + cache for block, cache in zip(blocks, caches, strict=True)]
    made = 0
    for freed in [*moves, head_bytes]:
        if room is None or needed <= room:
            break
        needed, made = needed - freed, made + 1
    return Offload(device, len(blocks) + 1 - max(0, made - len(blocks)), min(made, len(blocks)))
