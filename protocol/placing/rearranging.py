"""Lists a small swarm's possible chains of peers, fastest first, and finds a safe order for their moves."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from peerd.protocol.placing.holdings import NOTHING, Member, Window, reach_of, uncovered_end
from peerd.protocol.placing.placement import LONG_CONTEXT

# Shares of a token's time. Moves must gain the first between them, and each must gain its own cost too.
LEAST_GAIN = 0.03
_MOVE_COST = 0.005
_FETCH_COST = 0.005
# A span without cache for a long context can seldom shrink later, since that would slow short streams.
_CRAMPED_COST = 0.1

_EFFORT = 3000  # chains looked at, after which the search gives up

Shift = tuple[int, Window]  # a member's index, and where it goes
Shifts = tuple[Shift, ...]


class TooHard(Exception):
    """The search gave up."""


class Chain(NamedTuple):
    """The last legs of a route. The earliest, of `member`, runs `start:end`."""

    estimate: float
    start: int
    end: int
    member: int = -1
    used: int = 0  # a bit for each member in it
    seconds: float = 0.0
    shifts: Shifts = ()


class Search:
    """A*, from the last block back, so that the peer with the embedding takes what is left.

    Peers of every version must find the same first chain, or each may leave a gap to the other.
    """

    def __init__(self, members: Sequence[Member], total: int, tokens: int) -> None:
        self._members, self._total = members, total
        self._held = [member.window(tokens) for member in members]
        self._reaches = [reach_of(member.offer, tokens, total) for member in members]
        self._roomy = [
            reach_of(m.offer, min(LONG_CONTEXT, m.offer.max_length), total) if m.offer and r.widest else r
            for m, r in zip(members, self._reaches, strict=True)
        ]
        self._rates = sorted(
            (member.reads.block * member.pace + member.hop / width, width, 1 << index)
            for index, member in enumerate(members)
            if (width := max(self._held[index].limit, self._reaches[index].widest))
        )
        # A token's time if the fastest held all they can. It does not change as they move.
        self._scale, left = 0.0, total
        for m in sorted(members, key=lambda m: m.reads.block * m.pace):
            width = reach_of(m.offer, tokens, total).widest if m.offer else m.window(tokens).limit
            self._scale += m.reads.block * m.pace * min(width, left)
            left -= min(width, left)

    def fastest(self) -> Chain | None:
        return next(self._chains(by_moves=False), None)

    def fastest_safe(self, tokens: int) -> Chain | None:
        """Of the chains whose moves keep a context of `tokens` throughout, with the shifts in that order."""
        best = None
        for chain in self._chains(by_moves=True):
            if best and best.estimate <= chain.estimate:
                break
            if (shifts := _in_safe_order(chain, self._members, self._total, tokens)) is not None:
                ordered = chain._replace(estimate=chain.seconds + self._toll(shifts), shifts=shifts)
                best = min(best or ordered, ordered)
        return best

    def _chains(self, by_moves: bool) -> Iterator[Chain]:
        """Whole chains, cheapest first. `by_moves` keeps those that differ only in their moves."""
        queue = [Chain(self._least_to_come(self._total, 0, 0, 0.0), self._total, self._total)]
        seen, effort = set(), 0
        while queue and (chain := heapq.heappop(queue)).estimate < math.inf:
            if effort > _EFFORT:
                raise TooHard
            key = (chain.start, chain.end, chain.member, chain.used, by_moves and chain.shifts)
            if not chain.start:
                effort += len(self._members)  # for ordering its moves
                yield chain
            elif key not in seen:
                seen.add(key)
                for longer in self._extended(chain):
                    effort += 1
                    heapq.heappush(queue, longer)

    def _extended(self, chain: Chain) -> Iterator[Chain]:
        """Any other peer comes before it, where it is or in the widest span that it could take."""
        at = chain.start
        for index, held in enumerate(self._held):
            if chain.used >> index & 1:
                continue
            start = max(held.start, at - held.limit) if held.start < at <= held.end else at
            if start < at:
                yield self._with(chain, index, start, min(held.end, start + held.limit), chain.shifts)
            for window in {self._reaches[index].window(at), self._roomy[index].window(at)}:
                gains = window.start < start or window.limit > held.limit or not window.start
                if window.start < at and gains:
                    yield self._with(chain, index, window.start, window.end, (*chain.shifts, (index, window)))

    def _with(self, chain: Chain, index: int, start: int, furthest: int, shifts: Shifts) -> Chain:
        member, end = self._members[index], chain.start
        seconds = member.seconds(start, end)
        if chain.used and (cut := min(furthest, chain.end - 1)) > end:
            later = self._members[chain.member]
            shifted = member.seconds(start, cut) - later.seconds(end, cut) + later.hop
            if shifted < seconds:  # the faster of the two runs the blocks that both hold
                seconds, end = shifted, cut
        seconds, used = chain.seconds + seconds, chain.used | 1 << index
        to_come = start and self._least_to_come(
            start, used, end - start - 1, member.reads.block * member.pace
        )
        return Chain(seconds + self._toll(shifts) + to_come, start, end, index, used, seconds, shifts)

    def _least_to_come(self, blocks: int, used: int, spare: int, spare_rate: float) -> float:
        """The fastest unused peers run `blocks`, and up to `spare` more that now cost `spare_rate` each."""
        seconds = 0.0
        for rate, width, bit in self._rates:
            if not used & bit:
                if width <= blocks:
                    seconds, blocks = seconds + width * rate, blocks - width
                    continue
                taken = min(width - blocks, spare) if rate < spare_rate else 0
                seconds += blocks * rate - taken * (spare_rate - rate)
                blocks, spare = 0, spare - taken
                if not taken:
                    break
        return math.inf if blocks else seconds

    def _toll(self, shifts: Sequence[Shift]) -> float:
        moves = sum(self._members[index].holding is not None for index, _ in shifts)
        fetches = sum(not self._members[index].has_on_disk(window.blocks) for index, window in shifts)
        cramped = sum(self._roomy[index].start(window.end) > window.start for index, window in shifts)
        each = moves * _MOVE_COST + fetches * _FETCH_COST + cramped * _CRAMPED_COST
        return self._scale * (bool(moves) * LEAST_GAIN + each)


def _in_safe_order(chain: Chain, members: Sequence[Member], total: int, tokens: int) -> Shifts | None:
    """Orders its moves so that others always cover the mover, with cache for `tokens`. Idle peers help."""
    held = {index: member.window(tokens) for index, member in enumerate(members)}
    idle = [index for index in held if not chain.used >> index & 1]
    waiting, shifts = dict(chain.shifts), list[Shift]()

    def hole(without: int, moved: dict[int, Window]) -> int:
        return uncovered_end((held | moved | {without: NOTHING}).values(), total)

    def after_stand_ins(mover: int) -> dict[int, Window]:
        moved: dict[int, Window] = {}
        for index in idle:
            if (end := hole(mover, moved)) and not hole(index, moved):
                trial = moved | {index: reach_of(members[index].offer, tokens, total).window(end)}
                moved = trial if hole(mover, trial) < end else moved
        return {} if hole(mover, moved) else moved | {mover: waiting[mover]}

    while waiting:
        if not (moved := min(filter(None, map(after_stand_ins, waiting)), key=len, default=None)):
            return None
        for index, window in moved.items():
            shifts.append((index, window))
            held[index] = members[index].moved_to(window.blocks).window(tokens)
            waiting.pop(index, None)
    return tuple(shifts)
