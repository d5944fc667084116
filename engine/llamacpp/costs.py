"""What a model takes on llama.cpp, from its header alone. A loaded span measures its cache for itself."""

import math
import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.files.gguf.storage import EMBEDDING, HEAD, block_of
from peerd.engine.llamacpp.excerpt import end_entries, unread
from peerd.engine.llamacpp.messages import BATCH_ROWS, EXPERTS, HEAD_ROWS
from peerd.engine.llamacpp.renumbering import renumber
from peerd.engine.llamacpp.sizes import MASK_BYTES, SEQUENCES_SHARE, SPARE_CELLS
from peerd.engine.rewinding.snapshots import LONGEST_WINDOW, RECURRENT_SNAPSHOTS, WINDOW_SNAPSHOTS
from peerd.protocol.model import Blocks, CacheShape, CacheTerm, Footprint

_ATTENTION = re.compile(r"\.attn_(output|k|kv_a_mqa)\.")
_RECURRENT = re.compile(r"\.(ssm_|shortconv\.|time_mix_)")
_CELL_NOTES = 32  # that llama.cpp adds to a cell's keys and values when it states their size


class BlockCosts(NamedTuple):
    weights: int
    experts: int  # of those
    cell: int = 0  # for each position that it keeps
    window: int = 0  # how many it keeps, if not all
    state: int = 0

    @property
    def sequence(self) -> int:
        return self.state + self.window * self.cell


def footprint(contents: Contents, total: int) -> Footprint:
    tensors, blocks = dict(contents.tensors), block_costs(contents, total)
    vocabulary, width = tensors[EMBEDDING].shape
    embedding = tensors[EMBEDDING].size
    tail, whole = (sum(e.size for e in end_entries(tensors, first=f, last=True)) for f in (False, True))
    # A tied head is a second copy wherever llama.cpp lays it out differently.
    extra = logits_bytes(vocabulary) + embedding * (HEAD not in tensors)
    keys = _Keys(contents)
    used = keys.get("expert_used_count") / max(keys.get("expert_count"), 1)
    return Footprint(
        # llama.cpp has some cells and a sequence beyond the budget.
        tuple(block.weights + block.sequence + SPARE_CELLS * block.cell for block in blocks),
        embedding,
        tail + extra,
        embedding + tail - whole,
        _cache_shape(blocks, width),
        round(sum(block.weights - block.experts * (1 - used) for block in blocks) / total) if used else 0,
    )


def logits_bytes(vocabulary: int) -> int:
    return 4 * vocabulary * (BATCH_ROWS + HEAD_ROWS)


def padding_bytes(contents: Contents, blocks: Blocks) -> int:
    """A few spans need further blocks of zeros, which placement does not foresee."""
    padding: Counter[int | None] = Counter(renumber(contents, blocks).blocks[blocks.count :])
    return sum(unread(name, each).size * padding[block_of(name)] for name, each in contents.tensors.items())


def block_costs(contents: Contents, total: int) -> list[BlockCosts]:
    by_block: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in contents.tensors.items():
        by_block[block_of(name)][name] = tensor
    keys, costs = _Keys(contents), []
    windowed = keys.windowed(total)
    for block in range(total):
        tensors = by_block[block]
        weights = sum(tensor.size for tensor in tensors.values())
        experts = sum(tensor.size for name, tensor in tensors.items() if re.search(EXPERTS, name))
        state = keys.state_bytes(block) if any(map(_RECURRENT.search, tensors)) else 0
        attends = any(map(_ATTENTION.search, tensors)) or not (state or keys.recurs)
        cell = keys.cell_bytes(block, windowed=windowed[block]) if attends else 0
        window = keys.get("attention.sliding_window") if windowed[block] else 0
        costs.append(BlockCosts(weights, experts, cell, window if window <= LONGEST_WINDOW else 0, state))
    return costs


def _cache_shape(blocks: list[BlockCosts], width: int) -> CacheShape:
    copies = 1 + (RECURRENT_SNAPSHOTS if any(block.state for block in blocks) else WINDOW_SNAPSHOTS)
    sequences = [block.sequence * copies for block in blocks]
    cells = [0 if block.window else block.cell for block in blocks]
    once = MASK_BYTES + _CELL_NOTES
    if any(sequences):  # then it keeps its inputs too, and other sequences take a share of the budget
        cells = [math.ceil(cell / (1 - SEQUENCES_SHARE)) for cell in cells]
        once = math.ceil((once + 8 * width) / (1 - SEQUENCES_SHARE)) - 4 * width
    terms = *CacheTerm.bounding(cells), *CacheTerm.bounding(sequences, 1), CacheTerm(once, 1, len(blocks))
    return CacheShape(max(cells) + once, 4 * width, state_bytes=max(sequences), terms=terms)


class _Keys:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._prefix = f"{contents.metadata['general.architecture']}."
        self.recurs = any(map(_RECURRENT.search, contents.tensors))

    def get(self, key: str, block: int | None = None) -> int:
        """Zero if the file lacks it. Of a list, the block's value or the largest."""
        value: Any = self._contents.metadata.get(self._prefix + key)
        if isinstance(value, list):
            numbers = [each for each in value if isinstance(each, int)]
            value = numbers[block] if block is not None and block < len(numbers) else max(numbers, default=0)
        return max(value, 0) if isinstance(value, int) else 0

    def windowed(self, total: int) -> list[bool]:
        stated = renumber(self._contents, Blocks(0, total)).metadata
        pattern = stated.get(self._prefix + "attention.sliding_window_pattern", (0, None))[1]
        known = isinstance(pattern, list) and len(pattern) >= total
        return [bool(known and pattern[block]) for block in range(total)]

    def cell_bytes(self, block: int, *, windowed: bool) -> int:
        heads = self.get("attention.head_count", block)
        usual = self.get("embedding_length") // max(heads, 1)
        key, value = (
            (windowed and self.get(f"attention.{part}_length_swa")) or self.get(f"attention.{part}_length")
            for part in ("key", "value")
        )
        key, value = key or usual, 0 if self.get("attention.key_length_mla") else value or usual
        indexer = self.get("attention.indexer.key_length")
        return 2 * ((self.get("attention.head_count_kv", block) or heads) * (key + value) + indexer)

    def state_bytes(self, block: int) -> int:
        width, taps = self.get("embedding_length"), max(self.get("ssm.conv_kernel") - 1, 0)
        if head := self.get("wkv.head_size"):
            return 4 * width * (head + 2)
        if head := self.get("kda.head_dim"):
            return 4 * self.get("attention.head_count") * head * (head + 3 * (taps or 3))
        inner, state = self.get("ssm.inner_size"), self.get("ssm.state_size")
        convolved = taps * (inner + 2 * self.get("ssm.group_count") * state)
        return 4 * (inner * state + convolved + width * max(self.get("shortconv.l_cache") - 1, 0))
