"""Which peers may end a route whose request needs more of its last leg than the first release can do."""

from collections.abc import Sequence

import msgspec

from peerd.protocol.errors import NoRoute
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import Blocks
from peerd.protocol.requests.options import Options
from peerd.protocol.routes.routing import Holder, holders_of
from peerd.protocol.version import SCORING_WIRE


def newer_options(options: Options, *, penalizes: bool) -> list[str]:
    """Those of a request's options that only a newer last leg knows."""
    asked = {
        "prompt_logprobs": options.prompt_logprobs is not None,
        "min_new_tokens": options.min_new_tokens,
        "typical_p": options.typical_p not in (None, 1),
        "repetition_window": penalizes and options.repetition_window is not None,
    }
    return [name for name, is_asked in asked.items() if is_asked]


def older_last_holders(records: Sequence[PeerRecord], blocks: int) -> list[str]:
    return _last_holders([record for record in records if record.wire < SCORING_WIRE], blocks)


def check_last_holders(records: Sequence[PeerRecord], blocks: int, asked: Sequence[str]) -> None:
    older = older_last_holders(records, blocks)
    if older and older == _last_holders(records, blocks):
        raise NoRoute(
            f"{' and '.join(asked)} needs a newer peerd on a peer that holds the last block; "
            f"upgrade {older[0]}, or leave that out"
        )


def ending_on_newer(holders: list[Holder], records: Sequence[PeerRecord], blocks: int) -> list[Holder]:
    """An older peer still serves all its blocks but the last."""
    older = older_last_holders(records, blocks)
    usable = []
    for holder in holders:
        held = holder.span.blocks
        if held.end < blocks or holder.peer not in older:
            usable.append(holder)
        elif held.count > 1:
            span = msgspec.structs.replace(holder.span, blocks=Blocks(held.start, blocks - 1))
            usable.append(holder._replace(span=span))
    return usable


def _last_holders(records: Sequence[PeerRecord], blocks: int) -> list[str]:
    return [holder.peer for holder in holders_of(records) if holder.span.blocks.end == blocks]
