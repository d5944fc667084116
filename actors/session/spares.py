"""A route's warm spares as its entry sees them. Nothing of the call ever waits for one."""

from collections.abc import Callable
from dataclasses import dataclass

import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.session.entry import Entry
from peerd.actors.session.route import CurrentRoute
from peerd.protocol import limits, version
from peerd.protocol.model import AdapterId
from peerd.protocol.requests.events import RouteLeg
from peerd.protocol.routes.routing import Holder, HolderName, Hop, holders_of, machine_of
from peerd.protocol.routes.spares import Prospects, Spare, busy_devices, choose_spares
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import Advance, Follow, Followed, LinkLost, Message, NextLeg

_REVIEW_SECONDS = 1.0
_RETRY_SECONDS = 5.0  # a span that refused or was lost is left alone for so long
_NEAR_BATCHES = 2  # a spare that keeps up is never further behind


@dataclass(frozen=True)
class Followable:
    """What spares need to know of a call."""

    session: str
    tokens: list[int]  # which grows
    answer_start: int
    room: int
    adapter: AdapterId | None
    holders: Callable[[], list[Holder]]


@dataclass(eq=False)
class _Following:
    spare: Spare
    link: Link
    id: str
    source: "_Following | None"  # unless it reads from a leg
    told: int  # how many of the tokens it has been sent
    allowed: int = 0  # and how many it may compute
    known: int | None = None


class Spares:
    """Lasts for one route. What the spares computed stays with them as cached prefixes."""

    def __init__(
        self, entry: Entry, route: CurrentRoute, call: Followable, log: FilteringBoundLogger
    ) -> None:
        self._entry = entry
        self._call = call
        self._log = log
        self._route = route.hops
        self._leg_ids = {hop: route.leg_id(index) for index, hop in enumerate(self._route)}
        self._passed = route.known  # every leg holds the tokens before this position
        self._mailbox = Mailbox()
        self._following: dict[Spare, _Following] = {}
        self._warm = entry.warmed.cached(call.tokens, call.adapter)  # from earlier routes
        self._heard: dict[Hop, int] = {}  # how far each came on this one, dismissed or not
        self._retry_at: dict[HolderName, float] = {}

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        try:
            while True:
                self._review()
                with trio.move_on_after(_REVIEW_SECONDS):
                    while True:
                        self._hear(*await self._mailbox.receive())
        finally:
            self._remember()
            for following in list(self._following.values()):
                self._dismiss(following)

    def note_passed(self, position: int) -> None:
        self._passed = max(self._passed, position)
        for following in self._following.values():
            self._advance(following)

    def warming_successor(self) -> bool:
        """Whether a handover would pause the stream for less if it came later."""
        self._review()
        near = self._passed - _NEAR_BATCHES * limits.SPARE_BATCH_TOKENS
        return any(each.spare.successor and (each.known or 0) < near for each in self._following.values())

    def describe(self) -> list[RouteLeg]:
        return [
            RouteLeg(holder.peer, blocks.start, blocks.end, holder.span.quantization, each.known, name)
            for each in self._following.values()
            if each.known is not None
            for holder, blocks in [each.spare.hop]
            for name in [self._entry.names.get(holder.peer)]
        ]

    def _review(self) -> None:
        if len(self._call.tokens) < limits.SPARE_TOKENS:
            return
        wanted = choose_spares(self._route, self._call.room, self._prospects())
        for following in [each for spare, each in self._following.items() if spare not in wanted]:
            self._dismiss(following)
        for spare in wanted:
            if spare not in self._following:
                self._engage(spare)

    def _prospects(self) -> Prospects:
        entry, call, now = self._entry, self._call, trio.current_time()
        penalties, legs = entry.penalties(()), [hop.holder for hop in self._route]
        holders = [
            holder
            for holder in entry.staying(call.holders())
            if not penalties.get(holder.peer) and self._retry_at.get(holder.name, now) <= now
        ]
        busy = busy_devices(entry.live, entry.legs_on)
        if entry.settings.draft:
            busy |= {machine_of(h) for h in holders_of(entry.live) if h.peer == entry.world.network.peer}
        return Prospects(
            holders,
            newer={record.peer for record in entry.live if record.wire >= version.SPARES_WIRE},
            leaving={leg.name for leg in legs} - {leg.name for leg in entry.staying(legs)},
            busy=busy,
            warm=self._warm | self._heard | {spare.hop: call.room for spare in self._following},
            pace=entry.forecaster.forecast({}, 1, now).block,
            apart=entry.relays,
        )

    def _engage(self, spare: Spare) -> None:
        world, call, holder = self._entry.world, self._call, spare.hop.holder
        feeding = next((each for each in self._following.values() if each.spare.hop == spare.source), None)
        source = None
        if spare.source:
            name = feeding.id if feeding else self._leg_ids[spare.source]
            source = NextLeg(name, spare.source.holder.span.service, spare.source.holder.contact)
        link = world.network.open(holder.contact, holder.span.service, self._mailbox)
        following = _Following(spare, link, f"{world.random.getrandbits(64):016x}", feeding, len(call.tokens))
        self._following[spare] = following
        link.send(
            Follow(
                spare=following.id,
                session=call.session,
                model=self._entry.digest,
                blocks=spare.hop.blocks,
                tokens=list(call.tokens),
                reserve=call.room,
                upstream=spare.upstream,
                source=source,
                adapter=call.adapter.digest if call.adapter else None,
                answer_start=call.answer_start,
                successor=spare.successor,
            )
        )
        self._advance(following)

    def _advance(self, following: _Following) -> None:
        source, tokens = following.source, self._call.tokens
        allowed = min(self._passed, source.known or 0) if source else self._passed
        if allowed - following.allowed >= (1 if source else limits.SPARE_BATCH_TOKENS):
            following.link.send(Advance(tokens[following.told :], allowed))
            following.told, following.allowed = len(tokens), allowed

    def _hear(self, link: Link, message: Message) -> None:
        following = next((each for each in self._following.values() if each.link is link), None)
        if following is None:
            return
        if isinstance(message, Followed) and message.known <= following.told:
            following.known = self._heard[following.spare.hop] = message.known
            self.note_passed(self._passed)  # another spare may read from it
            return
        holder = following.spare.hop.holder
        reason = message.reason if isinstance(message, LinkLost) else f"it sent {type(message).__name__}"
        self._log.debug("lost a spare", remote=holder.peer, reason=reason)
        self._retry_at[holder.name] = trio.current_time() + _RETRY_SECONDS
        self._dismiss(following)

    def _dismiss(self, following: _Following) -> None:
        following.link.discard()
        following.link.close()
        self._following.pop(following.spare, None)
        for reader in [each for each in self._following.values() if each.source is following]:
            self._dismiss(reader)

    def _remember(self) -> None:
        """For the next route, be it this call's or that of the chat's next turn."""
        if not self._heard:
            return
        passed, adapter = self._call.tokens[: self._passed], self._call.adapter
        self._entry.prefixes.remember(passed, self._route, adapter)
        for length in sorted(set(self._heard.values()), reverse=True):
            hops = [hop for hop, known in self._heard.items() if known >= length]
            self._entry.warmed.remember(passed[:length], hops, adapter)
