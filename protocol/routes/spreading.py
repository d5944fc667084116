"""Shares a long prompt's blocks with idle machines, where that ends the call sooner."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from peerd.protocol import limits
from peerd.protocol.model import Blocks
from peerd.protocol.routes.pipeline import Pipeline, ReadingForecast
from peerd.protocol.routes.prefixes import longest_match
from peerd.protocol.routes.routing import (
    Forecast,
    Holder,
    Hop,
    blocks_fitting,
    machine_of,
    missing_blocks,
    overlap,
    upstream_precision,
)

_LEAST_GAIN = 1.05  # for which another machine is worth its risk of failing
_GAIN_FOR_A_SPARE = 1.5  # and for which a route of several legs does without a warm spare
_ALIKE = 1.2  # closer speeds differ by chance, and cuts that followed them would miss cached prefixes


class Workload(NamedTuple):
    prompt_tokens: int
    new_tokens: int  # expected; they take the same route, and pay for each hop
    room: int
    cached: Mapping[Hop, int]  # as `Prefixes` gives it


def spread(
    plan: list[Hop], idle: Sequence[Holder], work: Workload, decoding: Forecast, reading: ReadingForecast
) -> list[Hop]:
    """`plan`, or a faster route with the same arithmetic. Idle machines relieve its slowest leg in turn."""
    known = {hop: longest_match(length) for hop, length in work.cached.items()}
    lacking = work.prompt_tokens - min(known.get(hop, 0) for hop in plan)
    if lacking <= limits.STEP_TOKENS or not all(hop.holder.span.divisible for hop in plan):
        return plan

    def seconds(hops: list[Hop]) -> float:
        prompt = Pipeline(hops, known, work.prompt_tokens, reading).seconds
        return prompt + work.new_tokens * _token_seconds(hops, decoding)

    def pace(holder: Holder) -> float:
        return reading.block(holder.name).token

    def spareless(hops: list[Hop]) -> int:
        working = {machine_of(hop.holder) for hop in hops}
        left = (holder.span.blocks for holder in idle if machine_of(holder) not in working)
        return sum(gap.count for gap in missing_blocks(left, plan[-1].blocks.end))

    team = list(dict.fromkeys(hop.holder for hop in plan))
    offers = sorted(
        (holder for holder in idle if holder.span.divisible and holder.span.max_length >= work.room),
        key=lambda holder: (pace(holder), reading.delay(None, holder.peer), holder.name),
    )
    best, least, hops = plan, seconds(plan), plan
    while len(team) < limits.WINDOW_STEPS:
        machines = set(map(machine_of, team))
        offers = [holder for holder in offers if machine_of(holder) not in machines]
        slowest_first = sorted(hops, key=lambda hop: -hop.blocks.count * pace(hop.holder))
        helper = next((holder for hop in slowest_first for holder in offers if _can_help(holder, hop)), None)
        if helper is None:
            break
        team.append(helper)
        hops = _balance(_evened({h: pace(h) for h in team}), plan[-1].blocks.end, work.room) or hops
        followed = len(best) > 1 and work.prompt_tokens >= limits.SPARE_TOKENS
        exposes = followed and spareless(hops) > spareless(best)
        gain = _GAIN_FOR_A_SPARE if exposes else _LEAST_GAIN
        if upstream_precision(hops) == upstream_precision(plan) and seconds(hops) * gain < least:
            best, least = hops, seconds(hops)
    return best


def _can_help(holder: Holder, hop: Hop) -> bool:
    return overlap(holder.span.blocks, hop.blocks) and holder.span.precision == hop.holder.span.precision


def _token_seconds(hops: Sequence[Hop], forecast: Forecast) -> float:
    paces = [forecast.block.get(hop.holder.name, forecast.unknown_block) for hop in hops]
    blocks = sum(hop.blocks.count * pace for hop, pace in zip(hops, paces, strict=True))
    ring = itertools.pairwise([None, *(hop.holder.peer for hop in hops), None])
    return blocks + forecast.head_blocks * paces[-1] + sum(itertools.starmap(forecast.link, ring))


def _evened(paces: Mapping[Holder, float]) -> dict[Holder, float]:
    evened, level = {}, 0.0
    for holder in sorted(paces, key=paces.__getitem__):
        level = evened[holder] = level if paces[holder] < level * _ALIKE else paces[holder]
    return evened


def _balance(paces: Mapping[Holder, float], total: int, room: int) -> list[Hop] | None:
    """The legs, at most one on each holder, whose slowest is the fastest."""
    # Those whose spans end first must go first. Of equals the fastest goes last, and so runs the head.
    order = sorted(paces, key=lambda holder: (holder.span.blocks.end, -paces[holder], holder.name))
    fits = {h: blocks_fitting(h, h.span.blocks.count, room, h.span.cache_bytes) for h in order}

    def within(seconds: float) -> list[Hop] | None:
        counts = {h: count for h in order if (count := min(fits[h], int(seconds / paces[h] + 1e-6)))}
        hops, start = [], 0
        while start < total:
            holder = next((h for h in counts if h.span.blocks.covers(Blocks(start, start + 1))), None)
            if holder is None:
                return None
            hops.append(Hop(holder, Blocks(start, min(holder.span.blocks.end, start + counts.pop(holder)))))
            start = hops[-1].blocks.end
        return hops

    bounds = sorted({paces[h] * count for h in order for count in range(1, fits[h] + 1)})
    index = bisect.bisect_left(bounds, True, key=lambda seconds: within(seconds) is not None)
    return within(bounds[index]) if index < len(bounds) else None
