"""Holders for the rules to choose among. A token costs a byte a block, and a byte a leg."""

from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import SpanInfo
from peerd.protocol.model import Blocks, CacheShape
from peerd.protocol.routes.routing import Holder

SHAPE = CacheShape(block_bytes=1, output_bytes=1)


def holder(peer, start, end, cache=10**9, max_length=10**6, precision="fp32"):
    span = SpanInfo("span", Blocks(start, end), "native", "none", precision, True, SHAPE, cache, max_length)
    return Holder(Contact(peer), span)
