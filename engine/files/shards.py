"""Which weight files a span reads, told from the names in a checkpoint's index."""

import re
from collections import defaultdict
from collections.abc import Mapping

from peerd.engine.files.text_model import is_text
from peerd.protocol.model import Blocks

_NUMBERED = re.compile(r"(.*?)\.(\d+)\.")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.")
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe)\.")


def files_of_span(shards: Mapping[str, str], blocks: Blocks, total: int, *, tied: bool) -> set[str]:
    """For estimates. A peer itself fetches a file when its loader first asks for one of its tensors."""
    stacks: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    embedding, head, norms = set(), set(), set()
    for tensor, file in shards.items():
        if not is_text(tensor):
            continue
        if numbered := _NUMBERED.match(tensor):
            stacks[numbered[1]][int(numbered[2])].add(file)
        elif _HEAD.search(tensor):
            head.add(file)
        elif _EMBEDDING.search(tensor):
            embedding.add(file)
        else:
            norms.add(file)
    stack = max(stacks.values(), key=len, default={})
    files = {file for block in range(blocks.start, blocks.end) for file in stack.get(block, ())}
    if blocks.start == 0:
        files |= embedding or head
    if blocks.end == total:
        files |= norms | (embedding if tied and not head else head)
    return files
