"""Predicts one stream's time per token from the peers' positions, and what one peer could change in it."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from peerd.protocol.placing.holdings import NOTHING, Member, Window

ROUNDING = 1 + 1e-9
_WAYS_KEPT = 16


class _Times(NamedTuple):
    """The least time that a token takes up to each boundary, and from it on."""

    before: list[float]
    after: list[float]


class StreamTiming:
    def __init__(self, members: Sequence[Member], windows: Sequence[Window], total: int) -> None:
        self._members, self._windows, self._total = members, windows, total
        # A span with too little cache for all its blocks counts as only the last of them.
        self._legs = [Window(w.end - w.limit, w.end, w.limit) for w in windows]
        self._times = _times(members, self._legs, total)
        self.seconds = self._times.after[0]

    def needs(self, index: int) -> bool:
        """Whether it would be slower without this member."""
        held, bound = self._windows[index], self.seconds * ROUNDING
        if not held.limit or bound == math.inf:
            return bool(held.limit)
        ((through, _),) = _times_through(self._members[index], [held], self._times)
        return through <= bound and self._without(index).after[0] > bound

    def faster_than(
        self, seconds: float, index: int, windows: Sequence[Window]
    ) -> list[tuple[float, Window]]:
        """The `windows` in which this member would bring a token under `seconds`, with the time."""

        def beating(times: _Times) -> list[tuple[float, Window]]:
            found = _times_through(self._members[index], windows, times)
            return [(through, window) for through, window in found if through * ROUNDING < seconds]

        hopeful = beating(self._times)  # counts its present span too, which rules most out at little cost
        return beating(self._without(index)) if hopeful and self._legs[index].limit else hopeful

    def _without(self, index: int) -> _Times:
        return _times(self._members, [*self._legs[:index], NOTHING, *self._legs[index + 1 :]], self._total)


def _times(members: Sequence[Member], legs: Sequence[Window], total: int) -> _Times:
    held = [(m.reads.before, m.pace, m.hop, leg) for m, leg in zip(members, legs, strict=True) if leg.limit]
    return _Times(_sweep(held, total, 1), _sweep(held, total, -1))


def _sweep(held: Sequence[tuple[list[int], float, float, Window]], total: int, direction: int) -> list[float]:
    """The least time between each boundary and the model's start (direction 1) or end (-1)."""
    origin = 0 if direction > 0 else total
    entering: dict[int, list[tuple[float, list[int], float, float, int]]] = {}
    for reads, pace, hop, leg in held:
        first, last = (leg.start, leg.end)[::direction]
        entering.setdefault(first, []).append((math.inf, reads, pace * direction, hop, last))
    times = [math.inf] * (total + 1)
    times[origin] = best = 0.0
    running: list[tuple[float, list[int], float, float, int]] = []
    for at in range(origin, total - origin, direction):
        following, before, best, continuing = at + direction, best, math.inf, []
        for seconds, reads, pace, hop, last in running + entering.get(at, []):
            if seconds > before + hop:
                seconds = before + hop
            seconds += (reads[following] - reads[at]) * pace
            if seconds < best:
                best = seconds
            if following != last:
                continuing.append((seconds, reads, pace, hop, last))
        times[following], running = best, continuing
    return times


def _times_through(member: Member, windows: Sequence[Window], times: _Times) -> list[tuple[float, Window]]:
    """For each window, the time of the fastest route that has a leg in it."""
    into = [
        seconds - reads * member.pace
        for seconds, reads in zip(times.before, member.reads.before, strict=True)
    ]
    out = [
        seconds + reads * member.pace for seconds, reads in zip(times.after, member.reads.before, strict=True)
    ]
    found = []
    for window in windows:
        entries = itertools.accumulate(into[window.start : window.end], min)
        found.append((member.hop + min(map(operator.add, entries, out[window.start + 1 :])), window))
    return found


def route_seconds(members: Sequence[Member], tokens: int, total: int) -> float:
    """A token's time. Unlike in `StreamTiming`, a span that is short of cache may run any of its blocks."""
    windows = [member.window(tokens) for member in members]
    if all(window.limit in (0, window.end - window.start) for window in windows):
        return StreamTiming(members, windows, total).seconds
    # At each boundary, the time for each set of such spans that the route has used up.
    ways: list[dict[int, float]] = [{0: 0.0}, *({} for _ in range(total))]
    for at in range(total):
        kept: list[tuple[int, float]] = []
        for used, seconds in sorted(ways[at].items(), key=operator.itemgetter(1)):
            if len(kept) < _WAYS_KEPT and all(faster & ~used for faster, _ in kept):
                kept.append((used, seconds))
        for index, (start, end, limit) in enumerate(windows):
            if start <= at < end:
                bit = (limit < end - start) << index
                before = [(used | bit, seconds) for used, seconds in kept if not used & bit]
                for to in range(at + 1, min(end, at + limit) + 1) if before else ():
                    leg, there = members[index].seconds(at, to), ways[to]
                    for used, seconds in before:
                        if seconds + leg < there.get(used, math.inf):
                            there[used] = seconds + leg
    return min(ways[total].values(), default=math.inf)
