"""Passes a leg's cached outputs on to the warm spare of the next leg, which costs it no second cache."""

from collections.abc import Callable
from functools import partial

from peerd.actors.span.following import Host, Turn
from peerd.protocol import limits
from peerd.protocol.engine import Work
from peerd.protocol.span.joined_tokens import JoinedTokens
from peerd.protocol.span.ledger import Slot
from peerd.protocol.wire.flow import Lane
from peerd.protocol.wire.links import Link
from peerd.protocol.wire.messages import Borrow, Lent, LinkLost, Message


class Lending:
    def __init__(self, host: Host, spare_slot: Callable[[str], Slot | None]) -> None:
        """A spare lends too, where a leg's blocks take several to replace."""
        self._host = host
        self._spare_slot = spare_slot
        self._wishes: dict[Link, Borrow] = {}

    def takes(self, link: Link, message: Message) -> bool:
        if isinstance(message, LinkLost):
            self._wishes.pop(link, None)
        if not isinstance(message, Borrow):
            return False
        self._wishes[link] = message
        self._host.wake()
        return True

    def next_turn(self) -> Turn | None:
        """Connections share the machine's network, so a prompt that waits on any of them goes first."""
        if not self._wishes or self._prompts_wait():
            return None
        for link in self._wishes:
            if link.room(Lane.BACKGROUND) > 0:
                return partial(self._lend, link)
            link.on_room(Lane.BACKGROUND, self._host.wake)
        return None

    def _prompts_wait(self) -> bool:
        legs = self._host.schedule.legs.values()
        return any(leg.outlet.room(Lane.PROMPTS) < limits.BACKLOG_BYTES for leg in legs)

    async def _lend(self, link: Link) -> None:
        """It computes nothing and leaves the cache alone, so the leg may close meanwhile."""
        wish = self._wishes.pop(link)
        leg, end = self._host.schedule.legs.get(wish.leg), wish.position + len(wish.ids)
        slot = leg.slot if leg else self._spare_slot(wish.leg)
        outcome = None
        if slot and slot.ids[wish.position : end] == wish.ids:
            work = Work(slot.cache, JoinedTokens(slot.ids, end, []), end, outputs=len(wish.ids))
            outcome = await self._host.run(slot, work)
        if outcome and outcome.hidden:
            link.send(Lent(outcome.hidden))
        else:
            link.close("the leg before it no longer holds those tokens")
