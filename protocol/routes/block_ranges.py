"""Lets the rules that route whole requests route a call through only some blocks."""

from collections.abc import Iterator, Sequence

import msgspec

from peerd.protocol import limits
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import SpanInfo
from peerd.protocol.model import Blocks, CacheShape
from peerd.protocol.requests.hidden_states import Backward, Compute
from peerd.protocol.routes.routing import Holder, Hop, overlap

_OUTSIDE = "outside"


def holders_for(call: Compute, total: int, entry: Contact, holders: Sequence[Holder]) -> list[Holder]:
    """The spans as this call can use them. The blocks outside it get holders that cost nothing."""
    ends = [
        blocks for blocks in (Blocks(0, call.blocks.start), Blocks(call.blocks.end, total)) if blocks.count
    ]
    free = CacheShape(0, 1)
    outside = [
        SpanInfo(_OUTSIDE, end, "none", "none", "", True, free, 2**40, limits.PROMPT_TOKENS) for end in ends
    ]
    inside = [Holder(holder.contact, part) for holder in holders for part in _parts(call, holder.span)]
    return inside + [Holder(Contact(entry.peer), span) for span in outside]


def real_hops(plan: Sequence[Hop]) -> list[Hop]:
    return [hop for hop in plan if hop.holder.span.service != _OUTSIDE]


def _parts(call: Compute, span: SpanInfo) -> Iterator[SpanInfo]:
    if not overlap(span.blocks, call.blocks):
        return
    blocks = Blocks(max(span.blocks.start, call.blocks.start), min(span.blocks.end, call.blocks.end))
    if isinstance(call.direction, Backward):
        if span.backward:
            yield msgspec.structs.replace(span, blocks=blocks, cache=span.backward)
    elif call.direction.taps == "blocks":  # a leg gives only its last block's output
        share = span.cache_bytes // blocks.count
        for block in range(blocks.start, blocks.end):
            yield msgspec.structs.replace(span, blocks=Blocks(block, block + 1), cache_bytes=share)
    else:
        yield msgspec.structs.replace(span, blocks=blocks)
