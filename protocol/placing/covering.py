"""Closes the gaps in a swarm of any size, in one sweep from the last block to the first."""

from collections.abc import Sequence

from peerd.protocol.placing.holdings import Member, Window, reach_of

_ENDS_TRIED = 4


class Sweep:
    """Keeps each peer where it is, for as long as the others could still cover the blocks before it."""

    def __init__(self, members: Sequence[Member], total: int, tokens: int) -> None:
        self._members, self._total = members, total
        self._held = [member.window(tokens) for member in members]
        self._reaches = [reach_of(member.offer, tokens, total) for member in members]
        self._widths = [total - 1 - reach.start(total - 1) for reach in self._reaches]

    def possible(self) -> bool:
        everyone = sorted(range(len(self._members)), key=lambda index: -self._widths[index])
        tails = [index for index in everyone if self._furthest(index, self._total) < self._total]
        tails.sort(key=lambda index: self._widths[index] + self._furthest(index, self._total))
        return any(
            self._can_cover(self._furthest(tail, self._total), [i for i in everyone if i != tail])
            for tail in tails[:_ENDS_TRIED]
        )

    def moves(self) -> dict[int, Window] | None:
        """By the member's index. They can all be made at once."""
        unused = sorted(range(len(self._members)), key=lambda index: -self._widths[index])
        moves, end = {}, self._total
        while end:
            for index, start, stays in self._choices(end, unused):
                if self._can_cover(start, rest := [other for other in unused if other != index]):
                    if not stays:
                        moves[index] = self._reaches[index].window(end)
                    end, unused = start, rest
                    break
            else:
                return None
        return moves

    def _choices(self, end: int, unused: Sequence[int]) -> list[tuple[int, int, bool]]:
        """Those that are there already, then the fastest that nothing needs, then the nearest."""
        once = twice = 0
        for index in unused:
            mask = self._held[index].mask
            once, twice = once | mask, twice | once & mask
        alone = once & ~twice & ((1 << end) - 1)
        staying = sorted((start, i) for i in unused if (start := self._staying(i, end)) < end)
        moving = []
        for index in unused:
            if (start := self._reaches[index].start(end)) < end:
                member, uncovers = self._members[index], (self._held[index].mask & alone).bit_length()
                rate = member.seconds(start, end) / (end - start)
                moving.append((uncovers > 0, -uncovers, member.holding is not None, rate, index, start))
        return [(i, start, True) for start, i in staying] + [
            (i, start, False) for *_, i, start in sorted(moving)
        ]

    def _staying(self, index: int, end: int) -> int:
        held = self._held[index]
        return max(held.start, end - held.limit) if held.start < end <= held.end else end

    def _furthest(self, index: int, end: int) -> int:
        return min(self._staying(index, end), self._reaches[index].start(end))

    def _can_cover(self, end: int, unused: Sequence[int]) -> bool:
        """Whether these could run the blocks before `end`, one of them with the embedding."""
        if not end:
            return True
        firsts = [index for index in unused if self._furthest(index, 1) == 0]
        if firsts and self._fills(end, unused, firsts[0]):
            return True
        firsts.sort(key=lambda index: self._widths[index] - self._reaches[index].window(1).end)
        return any(self._fills(end, unused, first) for first in firsts[:_ENDS_TRIED])

    def _fills(self, end: int, unused: Sequence[int], first: int) -> bool:
        """Peers that are bound to certain blocks go first, wherever they can."""
        bound, free = list[int](), list[int]()
        for index in reversed(unused):
            if index != first:
                (free if self._members[index].offer and self._reaches[index].runs is None else bound).append(
                    index
                )
        while end and self._furthest(first, end):
            useful = [(start, index) for index in bound if (start := self._furthest(index, end)) < end]
            if useful:
                end, index = max(useful)
                bound.remove(index)
            elif free:
                end = self._furthest(free.pop(), end)
            else:
                return False
        return True
