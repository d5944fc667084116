"""Searches a small swarm for its fastest chain of peers, and for an order of moves that gets there."""

import functools
import heapq
import math
import operator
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

Step = tuple[int, Window]  # a member's index, and where it goes


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    chain: int  # a bit for each member on the route that results


class TooHard(Exception):
    """The search gave up."""


class Guard(NamedTuple):
    """What a complete swarm must keep."""

    tokens: int  # the context, after every step
    routes: Sequence[tuple[int, float]]  # the members of each move only for a chain that is no slower


class _Chain(NamedTuple):
    """The last legs of a route. The earliest, of `member`, runs `start:end`."""

    estimate: float
    start: int
    end: int
    member: int
    used: int
    seconds: float
    toll: float  # what its moves cost
    steps: tuple[Step, ...]
    ordered: bool = False


def _ever_free(members: Sequence[Member], total: int, tokens: int) -> set[int]:
    """Leaves out those whose blocks the others could not cover, however they moved."""
    fixed = {index: member.window(tokens).mask for index, member in enumerate(members)}
    free, width = set[int](), 0
    while True:
        for index in fixed:
            held = functools.reduce(operator.or_, (mask for i, mask in fixed.items() if i != index), 0)
            if members[index].offer and held.bit_count() + width >= total:
                break
        else:
            return free
        del fixed[index]
        free.add(index)
        width += max(
            members[index].window(tokens).limit, reach_of(members[index].offer, tokens, total).widest
        )


def _rough_best(members: Sequence[Member], total: int, tokens: int) -> float:
    """A token's time if the fastest held all they can. It does not change as they move."""
    seconds, left = 0.0, total
    for member in sorted(members, key=lambda member: member.work.block * member.pace):
        width = reach_of(member.offer, tokens, total).widest if member.offer else member.window(tokens).limit
        seconds += member.work.block * member.pace * min(width, left)
        left -= min(width, left)
    return seconds


class Search:
    """Best first, from the last block back, so that the peer with the embedding takes what is left."""

    def __init__(self, members: Sequence[Member], total: int, tokens: int, guard: Guard | None) -> None:
        self._members, self._total, self._guard = members, total, guard
        self._held = [member.window(tokens) for member in members]
        free = _ever_free(members, total, guard.tokens) if guard else range(len(members))
        self._reaches = [
            reach_of(m.offer if i in free else None, tokens, total) for i, m in enumerate(members)
        ]
        self._roomy = [
            reach_of(m.offer, min(LONG_CONTEXT, m.offer.max_length), total)
            if m.offer and i in free and tokens <= m.offer.max_length
            else self._reaches[i]
            for i, m in enumerate(members)
        ]
        widths = [max(held.limit, r.widest) for held, r in zip(self._held, self._reaches, strict=True)]
        self._rates = sorted(
            (member.work.block * member.pace + member.hop / width, width, 1 << index)
            for index, (member, width) in enumerate(zip(members, widths, strict=True))
            if width
        )
        self._scale = _rough_best(members, total, tokens)
        self._effort = 0

    def best(self) -> Plan | None:
        """None if no chain can be reached."""
        queue = [
            _Chain(self._least_to_come(self._total, 0, 0, 0.0), self._total, self._total, -1, 0, 0.0, 0.0, ())
        ]
        seen = set()
        while queue and queue[0].estimate < math.inf:
            chain = heapq.heappop(queue)
            if self._effort > _EFFORT:
                raise TooHard
            if chain.start:
                # In a complete swarm, equal chains differ in whether their moves can be made.
                key = (chain.start, chain.end, chain.member, chain.used, self._guard and chain.steps)
                if key not in seen:
                    seen.add(key)
                    for longer in self._extended(chain):
                        self._effort += 1
                        heapq.heappush(queue, longer)
            elif chain.ordered or not self._guard:
                return Plan(chain.steps, chain.used)
            elif (steps := self._in_safe_order(chain, self._guard)) is not None:
                estimate = chain.seconds + self._toll(steps)
                heapq.heappush(queue, chain._replace(estimate=estimate, steps=steps, ordered=True))
        return None

    def _extended(self, chain: _Chain) -> Iterator[_Chain]:
        at = chain.start
        for index, held in enumerate(self._held):
            if chain.used >> index & 1:
                continue
            start = max(held.start, at - held.limit) if held.start < at <= held.end else at
            if start < at:
                yield self._with(chain, index, start, min(held.end, start + held.limit), chain.steps)
            for window in {reach.window(at) for reach in {self._reaches[index], self._roomy[index]}}:
                gains = window.start < start or window.limit > held.limit or not window.start
                if window.start < at and gains:
                    yield self._with(chain, index, window.start, window.end, (*chain.steps, (index, window)))

    def _with(self, chain: _Chain, index: int, start: int, furthest: int, steps: tuple[Step, ...]) -> _Chain:
        member, end = self._members[index], chain.start
        seconds = member.seconds(start, end)
        if chain.used and (cut := min(furthest, chain.end - 1)) > end:
            later = self._members[chain.member]
            shifted = member.seconds(start, cut) - later.seconds(end, cut) + later.hop
            if shifted < seconds:  # the faster of the two runs the blocks that both hold
                seconds, end = shifted, cut
        seconds, used = chain.seconds + seconds, chain.used | 1 << index
        toll = chain.toll if steps is chain.steps else self._toll(steps)
        to_come = start and self._least_to_come(start, used, end - start - 1, member.work.block * member.pace)
        return _Chain(seconds + toll + to_come, start, end, index, used, seconds, toll, steps)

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

    def _toll(self, steps: Sequence[Step]) -> float:
        moves = fetches = cramped = moved = 0
        for index, window in steps:
            member = self._members[index]
            moves += member.holding is not None or moved >> index & 1
            fetches += not member.has_on_disk(window.blocks)
            cramped += self._roomy[index].start(window.end) > window.start
            moved |= 1 << index
        each = moves * _MOVE_COST + fetches * _FETCH_COST + cramped * _CRAMPED_COST
        return self._scale * (bool(moves) * LEAST_GAIN + each)

    def _in_safe_order(self, chain: _Chain, guard: Guard) -> tuple[Step, ...] | None:
        """The chain's moves, each made once others cover the mover. Idle peers stand in where none do."""
        pinned = functools.reduce(operator.or_, (route for route, s in guard.routes if chain.seconds > s), 0)
        waiting = dict(chain.steps)
        if any(pinned >> index & 1 for index in waiting):
            return None
        held = [member.window(guard.tokens) for member in self._members]
        idle = [index for index in range(len(held)) if not (chain.used | pinned) >> index & 1]
        steps: list[Step] = []
        while waiting:
            mover = next((index for index in waiting if not self._hole(held, index)), None)
            if mover is None:
                for mover in waiting:
                    if stand_ins := self._stand_ins(held, mover, [*idle, *waiting], guard.tokens):
                        break
                else:
                    return None
                for index, window in stand_ins:
                    held[index] = window
                steps += stand_ins
            steps.append((mover, window := waiting.pop(mover)))
            held[mover] = self._members[mover].moved_to(window.blocks).window(guard.tokens)
        return tuple(steps)

    def _stand_ins(self, held: list[Window], mover: int, others: list[int], tokens: int) -> list[Step]:
        held, steps = held.copy(), []
        others.remove(mover)
        while end := self._hole(held, mover):
            choices = []
            for index in others:
                window = reach_of(self._members[index].offer, tokens, self._total).window(end)
                if window.limit and not self._hole(held, index):
                    left = self._hole([*held[:index], window, *held[index + 1 :]], mover)
                    choices.append((left, self._members[index].holding is not None, index, window))
            if not choices or min(choices)[0] >= end:
                return []
            _, _, index, held[index] = min(choices)
            steps.append((index, held[index]))
            others.remove(index)
        return steps

    def _hole(self, held: list[Window], without: int) -> int:
        self._effort += 1
        return uncovered_end([*held[:without], NOTHING, *held[without + 1 :]], self._total)
