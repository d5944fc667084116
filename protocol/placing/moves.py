"""Decides which blocks a peer takes next. `docs/placement.md` gives the rules."""

import contextlib
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from peerd.protocol.membership.records import Intent, PeerRecord
from peerd.protocol.model import Blocks
from peerd.protocol.placing.covering import Sweep
from peerd.protocol.placing.holdings import (
    NOTHING,
    Member,
    Window,
    covered_context,
    member_of,
    reach_of,
    uncovered_end,
)
from peerd.protocol.placing.placement import CONTEXTS, LONG_CONTEXT
from peerd.protocol.placing.rearranging import LEAST_GAIN, Search, Shift, TooHard
from peerd.protocol.placing.single_losses import SingleLosses
from peerd.protocol.placing.timing import ROUNDING, StreamTiming, route_seconds

Reason = Literal["join", "gap", "context", "speed", "spare"]

_SEARCHED_PEERS = 12
_NEAR_TIE = 0.01
_STEPS_FORESEEN = 24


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
        window = swarm.place_to_join(index, claim.blocks if claim else None)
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
    members, served, downloading, claimed = [], [], [], False
    # All must reckon alike, or each may leave a gap to the other.
    wire_1 = any(record.wire == 1 and record.intent.offer for record in records)
    for record in sorted(records, key=lambda record: record.contact.peer):
        claim = record.intent.claim
        heeded = bool(claim and (claim.stage or not mine.intent.claim or record.peer < mine.peer))
        if member := member_of(record, total, heeded, wire_1):
            members.append(member)
            claimed |= heeded
            if heeded and _must_download(record.intent):
                downloading.append(record.peer)
            if serving := member_of(record, total, False, wire_1) if heeded else member:
                served.append(serving)
    return _swarm(tuple(members), tuple(served), claimed, frozenset(downloading), total)


def _must_download(intent: Intent) -> bool:
    offer, claim = intent.offer, intent.claim
    return bool(offer and claim and not any(run.covers(claim.blocks) for run in offer.on_disk))


def _without_downloads(member: Member, downloading: bool) -> Member:
    if downloading:
        return dataclasses.replace(member, holding=None, offer=None)
    return dataclasses.replace(member, offer=member.offer and replace(member.offer, only_on_disk=True))


class _Course(NamedTuple):
    """What the swarm as a whole is to do."""

    shifts: tuple[Shift, ...]
    reason: Reason
    tokens: int  # the context that spans leave cache for
    route: int | None = None  # a bit for each member that must stay for speed; None if no search says


class _Swarm:
    def __init__(
        self,
        members: tuple[Member, ...],
        served: tuple[Member, ...],
        claimed: bool,
        downloading: frozenset[str],
        total: int,
    ) -> None:
        self.members, self._claimed, self._total = members, claimed, total
        self._downloading = downloading
        self._served = [member.holding for member in served if member.holding]
        self.complete = not uncovered_end((holding.window(1) for holding in self._served), total)
        lengths = [known.max_length for m in members if (known := m.offer or m.holding)]
        capped = {min(tokens, cap) for tokens in CONTEXTS for cap in (min(lengths), max(lengths))}
        self._contexts = sorted(capped | {1}, reverse=True)

    def move_of(self, index: int) -> Move | None:
        if self.complete and (self._claimed or self._awaits_joiner):
            return None  # one move at a time, so each is judged among peers that really serve
        shifts, reason, tokens, route = self._course
        if shifts or not self.complete:
            window = dict(shifts[:1] if self.complete else shifts).get(index)
            return Move(window.blocks, reason) if window else None
        needed = (route or 0) >> index & 1 or self._needs(index)
        window = self._faster_place(index, tokens, LEAST_GAIN) if route is None else None
        if window and self._slows_none(index, window):
            return Move(window.blocks, "speed")
        window = None if needed else self._better_spare(index, tokens)
        if window and self._slows_none(index, window):
            return Move(window.blocks, "spare" if tokens == self._context else "context")
        return None

    def place_to_join(self, index: int, claimed: Blocks | None) -> Window | None:
        shifts, _, tokens, route = self._course
        if planned := next((window for mover, window in shifts if mover == index), None):
            return planned
        if route is None and self._context and (faster := self._faster_place(index, self._context, 0)):
            return faster
        places = (self._neediest(index, t, shifts, claimed) for t in self._contexts if t <= tokens)
        return next(filter(None, places), None)

    def can_do_without(self, index: int, longest: int) -> bool:
        tokens = covered_context(self._served, self._total, longest)
        others = (member.window(tokens) for other, member in enumerate(self.members) if other != index)
        return not uncovered_end(others, self._total)

    def _needs(self, index: int) -> bool:
        return any(stream.needs(index) for stream in self._streams)

    def _slows_none(self, index: int, window: Window) -> bool:
        """A large swarm goes by its `_streams` alone, which cost less and are not exact."""
        return len(self.members) > _SEARCHED_PEERS or not self._after([(index, window)])._slower_than(self)

    @functools.cached_property
    def _awaits_joiner(self) -> bool:
        return any(not m.holding and reach_of(m.offer, 1, self._total).widest for m in self.members)

    @functools.cached_property
    def _context(self) -> int:
        """The best of the contexts aimed for that the present positions give; 0 if they leave a gap."""
        return next((t for t in self._contexts if not uncovered_end(self._windows(t), self._total)), 0)

    def _windows(self, tokens: int) -> list[Window]:
        return [member.window(tokens) for member in self.members]

    @functools.cached_property
    def _course(self) -> _Course:
        if self.complete and self._context:
            return self._improvement()
        return self._repair_from_disk() or self._repair() or _Course((), "gap", self._contexts[0])

    def _repair_from_disk(self) -> _Course | None:
        """A download can take hours, so a gap does not wait for one if weights on disk can close it."""
        if self.complete or not self._downloading:
            return None
        members = tuple(_without_downloads(m, m.peer in self._downloading) for m in self.members)
        if not any(member.offer or member.holding for member in members):
            return None
        return _Swarm(members, (), False, frozenset(), self._total)._repair()

    def _repair(self) -> _Course | None:
        """Nothing runs while blocks are missing, so any peer may move, and all at once."""
        for tokens in self._contexts:
            try:
                if chain := self._search(tokens).fastest():
                    return _Course(chain.shifts, "gap", tokens, chain.used)
            except TooHard:
                if tokens == self._context:
                    return _Course((), "gap", tokens)
                sweep = Sweep(self.members, self._total, tokens)
                if sweep.possible() and (moves := sweep.moves()) is not None:
                    return _Course(tuple(moves.items()), "gap", tokens)
        return None

    def _improvement(self) -> _Course:
        if len(self.members) > _SEARCHED_PEERS:
            return _Course((), "speed", self._context)
        if self._wish.shifts and not self._awaits_joiner and self._outcome() is self:
            return _Course((), "speed", self._context, 0)
        return self._wish

    def _outcome(self) -> "_Swarm":
        """Where the moves end: peers plan afresh after each, and stop if the end would be slower."""
        path = [self]
        while shifts := path[-1]._wish.shifts:
            if len(path) > _STEPS_FORESEEN:
                return self
            path.append(path[-1]._after(shifts[:1]))
        outcome = path.pop()
        for earlier in reversed(path):
            if outcome._slower_than(earlier):
                outcome = earlier
        return outcome

    @functools.cached_property
    def _wish(self) -> _Course:
        """The longest context that slows no stream, and then the fastest chain."""
        now = self._context
        kept = covered_context([m.holding for m in self.members if m.holding], self._total, LONG_CONTEXT)
        sparing = [
            dataclasses.replace(m, offer=None) if self._needs(i) else m for i, m in enumerate(self.members)
        ]
        for tokens in (tokens for tokens in self._contexts if tokens >= now):
            for members in (self.members, sparing):  # failing the best chain, one that leaves routes alone
                with contextlib.suppress(TooHard):
                    if not (best := Search(members, self._total, tokens).fastest_safe(kept)):
                        break
                    if not best.shifts or not self._after(best.shifts)._slower_than(self):
                        return _Course(
                            best.shifts, "speed" if tokens == now else "context", tokens, best.used
                        )
        return _Course((), "speed", now)

    def _after(self, shifts: Sequence[Shift]) -> "_Swarm":
        members = list(self.members)
        for index, window in shifts:
            members[index] = members[index].moved_to(window.blocks)
        return _swarm(tuple(members), tuple(members), False, frozenset(), self._total)

    def _slower_than(self, other: "_Swarm") -> bool:
        return any(now > before * ROUNDING for now, before in zip(self._seconds, other._seconds, strict=True))

    @functools.cached_property
    def _seconds(self) -> list[float]:
        return [route_seconds(self.members, tokens, self._total) for tokens in self._contexts[:-1]]

    def _search(self, tokens: int) -> Search:
        if len(self.members) > _SEARCHED_PEERS:
            raise TooHard
        return Search(self.members, self._total, tokens)

    @functools.cached_property
    def _streams(self) -> list[StreamTiming]:
        """One for each context that can be served now, the longest first."""
        layouts = dict.fromkeys(tuple(self._windows(t)) for t in self._contexts if t <= self._context)
        return [StreamTiming(self.members, windows, self._total) for windows in layouts]

    def _faster_place(self, index: int, tokens: int, gain: float) -> Window | None:
        """The span that speeds a stream most while everybody else stays, and slows none."""
        member, longest = self.members[index], self._streams[0]
        now = min([longest.seconds, *(stream.seconds for stream in self._streams if stream.needs(index))])
        windows = reach_of(member.offer, tokens, self._total).windows
        found = [
            (seconds * (1 + _NEAR_TIE * (not member.has_on_disk(window.blocks))), window)
            for seconds, window in longest.faster_than(now * (1 - gain), index, windows)
        ]
        return min(found)[1] if found else None

    def _others(self, tokens: int, without: int, shifts: Sequence[Shift] = ()) -> list[Window]:
        return list((dict(enumerate(self._windows(tokens))) | dict(shifts) | {without: NOTHING}).values())

    def _holders(self, windows: Sequence[Window]) -> list[int]:
        changes = [0] * (self._total + 1)
        for _, end, limit in windows:
            changes[end - limit] += 1
            changes[end] -= 1
        return list(itertools.accumulate(changes[:-1]))

    def _neediest(
        self, index: int, tokens: int, shifts: Sequence[Shift] = (), claimed: Blocks | None = None
    ) -> Window | None:
        """The span that is the best spare, then that over the most blocks with the fewest other holders."""
        member, others = self.members[index], self._others(tokens, index, shifts)
        holders = self._holders(others)
        losses = SingleLosses(others, holders)
        need = [
            0,
            *itertools.accumulate(self._total ** max(0, 3 - count) * 720 // (1 + count) for count in holders),
        ]
        edges = {0, self._total} | {b for b in range(1, self._total) if holders[b - 1] != holders[b]}
        # Gaps fill from the front, in one piece. Spares that start together scatter.
        crowded = sum(other.holding is None for other in self.members) > _SEARCHED_PEERS
        salt = 0 if 0 in holders else zlib.crc32(member.peer.encode())

        def splits_a_gap(window: Window) -> bool:
            """The next peer could fill only one side. A part that is already downloaded is worth that."""
            inside = window.start > 0 and window.end < self._total
            downloaded = member.has_on_disk(window.blocks) and not member.has_on_disk(Blocks(0, self._total))
            return inside and not downloaded and not any(holders[window.start - 1 : window.end + 1])

        def worth(window: Window) -> tuple[float, bool, int]:
            bonus = 1 + _NEAR_TIE * member.has_on_disk(window.blocks)
            flush = (window.start in edges or window.end in edges) and not (salt and crowded)
            return (
                0 if splits_a_gap(window) else (need[window.end] - need[window.start]) * bonus,
                flush,
                -((window.start + salt) % self._total),
            )

        windows = reach_of(member.offer, tokens, self._total).windows
        best = max(windows, key=lambda window: (losses.relief(window), worth(window)), default=None)
        # A spare's claim stands unless it is far worse, or each new claim would unsettle all later ones.
        if best and claimed and 0 not in holders:
            kept = next((w for w in windows if (w.start, w.end) == (claimed.start, claimed.end)), best)
            return kept if 2 * worth(kept)[0] > worth(best)[0] else best
        return best

    def _better_spare(self, index: int, tokens: int) -> Window | None:
        """Worth a move if it leaves no block with one holder, or fewer by a quarter of the span.

        So is one that removes a single loss. It leaves no more such blocks, so no older peer would undo it.
        """
        others, held = self._others(tokens, index), self.members[index].window(tokens)
        holders = self._holders(others)
        lone = [0, *itertools.accumulate(count < 2 for count in holders)]
        spared = lone[held.end] - lone[held.end - held.limit]
        if spared == lone[-1] or not (window := self._neediest(index, tokens)):
            return None
        losses = SingleLosses(others, holders)
        now, then = losses.relief(held), losses.relief(window)
        if then.blocks >= now.blocks and then.peers > now.peers:
            return window
        would_spare = lone[window.end] - lone[window.start]
        return window if would_spare == lone[-1] or would_spare - spared >= window.limit / 4 else None


_swarm = functools.lru_cache(maxsize=32)(_Swarm)
