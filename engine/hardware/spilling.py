"""A span that is larger than its GPU keeps the rest in RAM, experts first. This says what that costs."""

import math
import re

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from peerd.engine.files.gguf.storage import Storage, block_of
from peerd.engine.llamacpp.messages import EXPERTS
from peerd.protocol.model import Blocks, Footprint

_AMPLE_CACHE_TOKENS = 16384
_ENOUGH_CACHE_TOKENS = 4096  # not to push any weights off for more


def expert_share(storage: Storage) -> float:
    """Of the blocks' bytes."""
    experts = total = 0
    for name, (kind, shape) in storage.tensors.items():
        if block_of(name) is not None:
            values, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
            stored = math.prod(shape) // values * size
            total += stored
            experts += stored * bool(re.search(EXPERTS, name))
    return experts / max(total, 1)


def mixed_speed(sizes: Footprint, experts: float, own: int, memory: int, gpu: float, ram: float) -> float:
    """In bytes a second, of the largest span that `memory` holds, with `own` of it on the GPU.

    Smaller spans spill less and are faster, but an offer states one speed, and must not promise too much.
    """
    held = min(memory, sizes.weights(Blocks(0, len(sizes.block_bytes))))
    # All that follows is in shares of the weights. A token reads all but the experts, and a few of those.
    spilled = max(0, held - own) / max(held, 1)
    read = sum(sizes.block_reads) / sum(sizes.block_bytes)
    read_of_experts = max(0, read - (1 - experts)) / experts if experts else 0
    from_ram = min(1, (min(spilled, experts) * read_of_experts + max(0, spilled - experts)) / read)
    return 1 / (from_ram / ram + (1 - from_ram) / gpu)


def most_cache(sizes: Footprint, blocks: Blocks, own: int) -> int:
    """Unless the owner asks for more. The cache is allocated at once, and pushes weights off the GPU."""
    ample, left = sizes.cache.size(blocks.count, _AMPLE_CACHE_TOKENS), own - sizes.weights(blocks)
    return left if left >= sizes.cache.size(blocks.count, _ENOUGH_CACHE_TOKENS) else max(ample, own // 2)
