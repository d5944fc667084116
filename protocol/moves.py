"""Decides which blocks a peer takes next. `docs/placement.md` gives the rules."""

import functools
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from peerd.protocol.covering import Sweep
from peerd.protocol.members import (
    NOTHING,
    Holding,
    Member,
    Window,
    member_of,
    reach_of,
    served_by,
    uncovered_end,
    usable_context,
)
from peerd.protocol.model import Blocks
from peerd.protocol.placement import CONTEXTS, LONG_CONTEXT
from peerd.protocol.rearranging import LEAST_GAIN, Guard, Search, Step, TooHard
from peerd.protocol.records import PeerRecord

Reason = Literal["join", "gap", "context", "speed", "spare"]

_SEARCHED_PEERS = 12
_NEAR_TIE = 0.01


class Move(NamedTuple):
    blocks: Blocks
    reason: Reason


def next_move(records: Sequence[PeerRecord], me: str, total: int) -> Move | None:
    """What `me` should hold in place of what it holds. `records` are those of all live peers."""
    mine = next((record for record in records if record.peer == me), None)
    if not mine or not (member := member_of(mine, total, heed_claim=False)) or not member.offer:
        return None
    if (claim := mine.intent.claim) and claim.stage:
        return Move(claim.blocks, "join")
    swarm = _swarm_seen_by(mine, records, total)
    index = [other.peer for other in swarm.members].index(me)
    if not member.holding:
        window = swarm.place_to_join(index)
        return Move(window.blocks, "join") if window else None
    move = swarm.move_of(index)
    if not move or move.blocks == member.holding.blocks:
        return None
    if swarm.complete:
        # Nothing says how long the running sessions are, so a peer with any keeps the whole context.
        longest = member.holding.max_length if any(load.legs for load in mine.spans) else LONG_CONTEXT
        if not swarm.can_do_without(index, longest):
            return None
    return move


def _swarm_seen_by(mine: PeerRecord, records: Sequence[PeerRecord], total: int) -> "_Swarm":
    """Of two claims that have not begun to load, the one with the lower peer id does not see the other."""
    members, served, claimed = [], [], False
    for record in sorted(records, key=lambda record: record.contact.peer):
        claim = record.intent.claim
        heeded = bool(claim and (claim.stage or not mine.intent.claim or record.peer < mine.peer))
        if member := member_of(record, total, heeded):
            members.append(member)
            claimed |= heeded
            if holding := served_by(record, total) if heeded else member.holding:
                served.append(holding)
    return _swarm(tuple(members), tuple(served), claimed, total)


class _Course(NamedTuple):
    """What the swarm as a whole is to do."""

    steps: tuple[Step, ...]
    reason: Reason
    tokens: int  # the context that spans leave cache for
    route: int | None = None  # a bit for each member that must stay for speed; None if no search says


class _Times(NamedTuple):
    """The least time that a token takes up to each boundary, and from it on."""

    before: list[float]
    after: list[float]


class _Swarm:
    def __init__(
        self, members: tuple[Member, ...], served: tuple[Holding, ...], claimed: bool, total: int
    ) -> None:
        self.members, self._served, self._claimed, self._total = members, served, claimed, total
        self.complete = not uncovered_end((holding.window(1) for holding in served), total)
        lengths = [(m.offer or m.holding).max_length for m in members]  # type: ignore[union-attr]
        capped = {min(tokens, cap) for tokens in CONTEXTS for cap in (min(lengths), max(lengths))}
        self._contexts = sorted(capped | {1}, reverse=True)

    def move_of(self, index: int) -> Move | None:
        if self.complete and self._claimed:
            return None  # one move at a time, so each is judged among peers that really serve
        steps, reason, tokens, route = self._course
        if steps or not self.complete:
            window = dict(steps[:1] if self.complete else steps).get(index)
            return Move(window.blocks, reason) if window else None
        needed = self._on_route(index) if route is None else route >> index & 1
        if route is None and (window := self._faster_place(index, tokens, LEAST_GAIN)):
            return Move(window.blocks, "speed")
        if not needed and (window := self._better_spare(index, tokens)):
            return Move(window.blocks, "spare" if tokens == self._context else "context")
        return None

    def place_to_join(self, index: int) -> Window | None:
        steps, _, tokens, route = self._course
        if planned := next((window for mover, window in steps if mover == index), None):
            return planned
        if route is None and self._context and (faster := self._faster_place(index, self._context, 0)):
            return faster
        places = (self._neediest(index, fewer, steps) for fewer in self._contexts if fewer <= tokens)
        return next(filter(None, places), None)

    def can_do_without(self, index: int, longest: int) -> bool:
        tokens = usable_context(self._served, self._total, longest)
        others = (member.window(tokens) for other, member in enumerate(self.members) if other != index)
        return not uncovered_end(others, self._total)

    @functools.cached_property
    def _context(self) -> int:
        """The best of the contexts aimed for that the present positions give; 0 if they leave a gap."""
        return next((t for t in self._contexts if not uncovered_end(self._windows(t), self._total)), 0)

    def _windows(self, tokens: int) -> list[Window]:
        return [member.window(tokens) for member in self.members]

    @functools.cached_property
    def _course(self) -> _Course:
        return self._improvement() if self.complete and self._context else self._repair()

    def _repair(self) -> _Course:
        """Nothing runs while blocks are missing, so any peer may move, and all at once."""
        for tokens in self._contexts:
            try:
                if plan := self._search(tokens, None).best():
                    return _Course(plan.steps, "gap", tokens, plan.chain)
            except TooHard:
                if tokens == self._context:
                    return _Course((), "gap", tokens)
                sweep = Sweep(self.members, self._total, tokens)
                if sweep.possible() and (moves := sweep.moves()) is not None:
                    return _Course(tuple(moves.items()), "gap", tokens)
        return _Course((), "gap", self._contexts[0])

    def _improvement(self) -> _Course:
        now = self._context
        kept = usable_context([m.holding for m in self.members if m.holding], self._total, LONG_CONTEXT)
        for tokens in (tokens for tokens in self._contexts if tokens >= now):
            try:
                guard = Guard(kept) if tokens == now else Guard(kept, self._route, self._times.after[0])
                if plan := self._search(tokens, guard).best():
                    route = plan.chain | guard.route
                    return _Course(plan.steps, "speed" if tokens == now else "context", tokens, route)
            except TooHard:
                continue
        return _Course((), "speed", now)

    def _search(self, tokens: int, guard: Guard | None) -> Search:
        if len(self.members) > _SEARCHED_PEERS:
            raise TooHard
        return Search(self.members, self._total, tokens, guard)

    @functools.cached_property
    def _legs(self) -> list[Window]:
        """A span with too little cache for all its blocks counts as only the last of them."""
        return [Window(w.end - w.limit, w.end, w.limit) for w in self._windows(self._context)]

    @functools.cached_property
    def _times(self) -> _Times:
        return _times(self.members, self._legs, self._total)

    @functools.cached_property
    def _route(self) -> int:
        return sum(self._on_route(index) << index for index in range(len(self.members)))

    def _on_route(self, index: int) -> bool:
        held = self.members[index].window(self._context)
        if not held.limit or self._times.after[0] == math.inf:
            return bool(held.limit)
        if _time_through(self.members[index], held, self._times) > self._times.after[0] * (1 + 1e-9):
            return False
        return self._times_without(index).after[0] > self._times.after[0] * (1 + 1e-9)

    def _times_without(self, index: int) -> _Times:
        return _times(self.members, [*self._legs[:index], NOTHING, *self._legs[index + 1 :]], self._total)

    def _faster_place(self, index: int, tokens: int, gain: float) -> Window | None:
        """The span that speeds a stream most while everybody else stays."""
        member, now = self.members[index], self._times.after[0]

        def best(times: _Times) -> Window | None:
            windows = reach_of(member.offer, tokens, self._total).windows
            found = [(s, w) for s, w in _times_through(member, windows, times) if s < now * (1 - gain - 1e-9)]
            fetching = [(s * (1 + _NEAR_TIE * (not member.has_on_disk(w.blocks))), w) for s, w in found]
            return min(fetching)[1] if found else None

        window = best(self._times)
        return best(self._times_without(index)) if window and member.holding else window

    def _holders(self, tokens: int, without: int, steps: Sequence[Step] = ()) -> list[int]:
        changes = [0] * (self._total + 1)
        for _, end, limit in (
            dict(enumerate(self._windows(tokens))) | dict(steps) | {without: NOTHING}
        ).values():
            changes[end - limit] += 1
            changes[end] -= 1
        return list(itertools.accumulate(changes[:-1]))

    def _neediest(self, index: int, tokens: int, steps: Sequence[Step] = ()) -> Window | None:
        """The span over the most blocks with the fewest other holders."""
        member, holders = self.members[index], self._holders(tokens, index, steps)
        need = [
            0,
            *itertools.accumulate(self._total ** max(0, 3 - count) * 720 // (1 + count) for count in holders),
        ]
        edges = {0, self._total} | {b for b in range(1, self._total) if holders[b - 1] != holders[b]}
        # Gaps fill from the front, in one piece. Spares that start together scatter.
        salt = 0 if 0 in holders else zlib.crc32(member.peer.encode())

        def worth(window: Window) -> tuple[float, bool, int]:
            bonus = 1 + _NEAR_TIE * member.has_on_disk(window.blocks)
            flush = window.start in edges or window.end in edges
            return (
                (need[window.end] - need[window.start]) * bonus,
                flush,
                -((window.start + salt) % self._total),
            )

        return max(reach_of(member.offer, tokens, self._total).windows, key=worth, default=None)

    def _better_spare(self, index: int, tokens: int) -> Window | None:
        """Worth a move if it leaves no block with one holder, or fewer by a quarter of the span."""
        holders, held = self._holders(tokens, index), self.members[index].window(tokens)
        lone = [0, *itertools.accumulate(count < 2 for count in holders)]
        spared = lone[held.end] - lone[held.end - held.limit]
        if spared == lone[-1] or not (window := self._neediest(index, tokens)):
            return None
        would_spare = lone[window.end] - lone[window.start]
        return window if would_spare == lone[-1] or would_spare - spared >= window.limit / 4 else None


_swarm = functools.lru_cache(maxsize=4)(_Swarm)


def _times(members: Sequence[Member], legs: Sequence[Window], total: int) -> _Times:
    held = [(m.work.before, m.pace, m.hop, leg) for m, leg in zip(members, legs, strict=True) if leg.limit]
    return _Times(_sweep(held, total, 1), _sweep(held, total, -1))


def _sweep(held: Sequence[tuple[list[int], float, float, Window]], total: int, direction: int) -> list[float]:
    """The least time between each boundary and the model's start (direction 1) or end (-1)."""
    origin = 0 if direction > 0 else total
    entering: dict[int, list[tuple[float, list[int], float, float, int]]] = {}
    for work, pace, hop, leg in held:
        first, last = (leg.start, leg.end)[::direction]
        entering.setdefault(first, []).append((math.inf, work, pace * direction, hop, last))
    times = [math.inf] * (total + 1)
    times[origin] = best = 0.0
    running: list[tuple[float, list[int], float, float, int]] = []
    for at in range(origin, total - origin, direction):
        following, before, best, continuing = at + direction, best, math.inf, []
        for seconds, work, pace, hop, last in running + entering.get(at, []):
            if seconds > before + hop:
                seconds = before + hop
            seconds += (work[following] - work[at]) * pace
            if seconds < best:
                best = seconds
            if following != last:
                continuing.append((seconds, work, pace, hop, last))
        times[following], running = best, continuing
    return times


def _time_through(member: Member, window: Window, times: _Times) -> float:
    return _times_through(member, [window], times)[0][0]


def _times_through(member: Member, windows: Sequence[Window], times: _Times) -> list[tuple[float, Window]]:
    """For each window, about the time of the fastest route that has a leg in it."""
    into = [
        seconds - work * member.pace for seconds, work in zip(times.before, member.work.before, strict=True)
    ]
    out = [
        seconds + work * member.pace for seconds, work in zip(times.after, member.work.before, strict=True)
    ]
    found = []
    for window in windows:
        entries = into[window.start : window.end]
        start = window.start + entries.index(entry := min(entries))
        found.append((entry + member.hop + min(out[start + 1 : window.end + 1]), window))
    return found
