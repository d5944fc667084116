"""A span as a warm spare: in idle time and idle cache it computes what it would need to replace a leg."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec
import trio

from peerd.actors.span.schedule import Schedule
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.engine import Outcome, Work
from peerd.protocol.membership.records import SpanInfo, SpareProgress
from peerd.protocol.model import Sampling, Tensor
from peerd.protocol.span.joined_tokens import JoinedTokens
from peerd.protocol.span.ledger import CacheEdit, CacheKey, Ledger, Slot
from peerd.protocol.span.openings import objection_to_following
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import Advance, Borrow, Follow, Followed, Lent, LinkLost, Message

_BATCHES_AHEAD = 2  # so that one travels while the other is computed

Turn = Callable[[], Awaitable[None]]
RunAside = Callable[[Slot, Work], Awaitable[Outcome | None]]  # None if the engine failed


class Host(NamedTuple):
    """The parts of a span that its spares use."""

    info: SpanInfo
    ledger: Ledger
    schedule: Schedule
    mailbox: Mailbox
    run: RunAside
    owe: Callable[[CacheEdit | None], None]
    wake: Callable[[], object]
    report: Callable[[], None]
    refusal: Callable[[], str | None]


class _Batch(NamedTuple):
    start: int
    end: int
    hidden: Tensor | None = None


@dataclass(eq=False)
class _Spare:
    control: Link
    source: Link | None
    order: Follow
    tokens: list[int]
    slot: Slot
    fetched: int  # the end of the last batch that it has, or has asked for
    allowed: int = 0
    asked: _Batch | None = None
    batches: deque[_Batch] = field(default_factory=deque)


class Following:
    def __init__(self, world: World, host: Host) -> None:
        self._world = world
        self._host = host
        self._spares: dict[Link, _Spare] = {}  # by control link; the longest waiter for a turn comes first

    @property
    def progress(self) -> tuple[SpareProgress, ...]:
        spares = self._spares.values()
        return tuple(sorted(SpareProgress(s.order.blocks, len(s.slot.ids), len(s.tokens)) for s in spares))

    def slot_of(self, name: str) -> Slot | None:
        return next((spare.slot for spare in self._spares.values() if spare.order.spare == name), None)

    def takes(self, link: Link, message: Message) -> bool:
        """Handles the message if it concerns a spare."""
        spare = next((s for s in self._spares.values() if link in (s.control, s.source)), None)
        match message:
            case Follow() if spare is None:
                self._begin(link, message)
            case _ if spare is None:
                return isinstance(message, Advance | Lent)  # it crossed the spare's end
            case Advance(ids, allowed) if allowed <= len(spare.tokens) + len(ids) <= spare.order.reserve:
                spare.tokens += ids
                spare.allowed = allowed
                self._fetch(spare)
            case Lent(hidden) if spare.asked:
                spare.batches.append(spare.asked._replace(hidden=hidden))
                spare.asked = None
                self._fetch(spare)
            case LinkLost(reason):
                self._end(spare, reason)
            case _:
                self._end(spare, f"a spare cannot take that {type(message).__name__}")
        return True

    def end_all(self, reason: str) -> None:
        for spare in list(self._spares.values()):
            self._end(spare, reason)

    def next_turn(self) -> Turn | None:
        """Any open leg stops the spares. A successor gives way only to steps that are waiting."""
        legs = self._host.schedule.legs.values()
        for spare in self._spares.values():
            if spare.batches and not (any(leg.steps for leg in legs) if spare.order.successor else legs):
                return partial(self._compute, spare)
        return None

    def _begin(self, link: Link, order: Follow) -> None:
        host = self._host
        if reason := host.refusal() or objection_to_following(order, host.info, self._world.model):
            link.close(reason)
            return
        if len(self._spares) >= limits.SPARES_PER_SPAN or (host.schedule.legs and not order.successor):
            link.close("it is not idle")
            return
        key = CacheKey(order.blocks, order.upstream, adapter=order.adapter)
        lost = partial(self._forget, link, "its cache was needed")
        place = host.ledger.follow(key, order.tokens, order.reserve, lost, evicts=order.successor)
        if place is None:
            link.close(f"it has no idle cache for {order.reserve} tokens")
            return
        slot, edit = place
        host.owe(edit)
        source = None
        if order.source and order.source.contact:
            source = self._world.network.open(order.source.contact, order.source.service, host.mailbox)
        bare = msgspec.structs.replace(order, tokens=[])
        self._spares[link] = spare = _Spare(link, source, bare, list(order.tokens), slot, len(slot.ids))
        self._tell(spare)
        self._log("spare opened", spare)

    def _fetch(self, spare: _Spare) -> None:
        while not spare.asked and len(spare.batches) < _BATCHES_AHEAD and spare.fetched < spare.allowed:
            batch = _Batch(spare.fetched, min(spare.allowed, spare.fetched + limits.STEP_TOKENS))
            spare.fetched = batch.end
            if spare.source and spare.order.source:
                spare.asked, ids = batch, spare.tokens[batch.start : batch.end]
                spare.source.send(Borrow(spare.order.source.leg, batch.start, ids))
            else:
                spare.batches.append(batch)
        self._host.wake()

    async def _compute(self, spare: _Spare) -> None:
        """A leg may open on the cache meanwhile. Its work comes after this turn, which is therefore short."""
        host, slot, order, batch = self._host, spare.slot, spare.order, spare.batches[0]
        self._spares[spare.control] = self._spares.pop(spare.control)
        start, pace = len(slot.ids), host.schedule.pace
        end = min(batch.end, start + pace.prompt_tokens(order.blocks.count, shared=True))
        work = Work(
            slot.cache,
            JoinedTokens(spare.tokens, end, []),
            start,
            batch.hidden,
            batch.start,
            sampling=Sampling(answer_start=order.answer_start),
            room=order.reserve,
            may_wait=host.info.rewinds,
        )
        if not host.info.rewinds:  # that leg could not undo these
            slot.ids += spare.tokens[start:end]
        started = trio.current_time()
        outcome = await host.run(slot, work)
        if outcome is None or outcome.catching_up or spare.control not in self._spares:
            return
        slot.ids[start:] = spare.tokens[start:end]
        if (count := end - start) > 1:  # one token would pass for a stream's, though it lacks the head
            pace.record(count, count * order.blocks.count, trio.current_time() - started)
        if end == batch.end:
            spare.batches.popleft()
            self._fetch(spare)
            self._tell(spare)

    def _tell(self, spare: _Spare) -> None:
        spare.control.send(Followed(len(spare.slot.ids)))
        self._host.report()

    def _end(self, spare: _Spare, reason: str) -> None:
        self._forget(spare.control, reason)
        self._host.ledger.unfollow(spare.slot)
        self._host.owe(self._host.ledger.trimming(spare.slot))
        self._host.report()

    def _forget(self, control: Link, reason: str) -> None:
        spare = self._spares.pop(control)
        for link in filter(None, (control, spare.source)):
            link.close(reason)
        self._log("spare closed", spare, reason=reason)

    def _log(self, event: str, spare: _Spare, **fields: str) -> None:
        order, held = spare.order, len(spare.slot.ids)
        log = self._world.log.bind(session=order.session, blocks=str(order.blocks))
        log.info(event, cached_tokens=held, **fields)
