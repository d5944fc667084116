"""Refuses a batch whose sequences would only wait for each other's room."""

from collections.abc import Sequence

import msgspec

from peerd.protocol.errors import TooLong
from peerd.protocol.routes.routing import Holder, plan_route


def check_batch(holders: Sequence[Holder], total: int, sequences: int, length: int) -> None:
    """Fills the routes of an idle swarm one by one. If none takes even one sequence, admission says why."""
    left, fitting = list(holders), 0
    while fitting < sequences and (plan := plan_route(left, total, length)):
        sizes = dict.fromkeys((hop.holder for hop in plan), 0)
        for hop in plan:
            sizes[hop.holder] += hop.holder.span.cache.size(hop.blocks.count, length)
        count = max(1, min(holder.span.cache_bytes // size for holder, size in sizes.items()))
        fitting += count
        left = [_less(holder, count * sizes.get(holder, 0)) for holder in left]
    if 0 < fitting < sequences:
        raise TooLong(
            f"a batch of {sequences} sequences of {length} tokens is over the {fitting} that the peers' "
            "caches can hold at once; use fewer sequences, beams or tokens, or raise --attn-cache-size"
        )


def _less(holder: Holder, used: int) -> Holder:
    span = msgspec.structs.replace(holder.span, cache_bytes=max(0, holder.span.cache_bytes - used))
    return Holder(holder.contact, span)
