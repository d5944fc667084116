"""Finds a call a route and room on it, waiting for missing blocks and for its turn."""

from collections.abc import Awaitable, Callable, Sequence

import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.session.entry import Entry
from peerd.actors.session.route import CurrentRoute, RouteFailed, TurnedAway
from peerd.protocol import limits
from peerd.protocol.errors import Busy, Internal, NoRoute, TooLong
from peerd.protocol.membership.models import arriving
from peerd.protocol.model import AdapterId
from peerd.protocol.requests.events import Waiting
from peerd.protocol.routes.adapter_names import serving
from peerd.protocol.routes.admission import Demand, Ticket, first_reservation, length_ceiling
from peerd.protocol.routes.routing import (
    Holder,
    Hop,
    holders_of,
    longest_session,
    missing_blocks,
    overlap,
    plan_route,
)
from peerd.protocol.routes.spares import with_spares
from peerd.protocol.routes.spreading import Workload, spread
from peerd.protocol.routes.waiting import Patience, loading, why_no_route, why_waiting

_FIRST_IN_QUEUE_SECONDS = 0.1
_LATER_IN_QUEUE_SECONDS = 1.0
_USUAL_ANSWER_TOKENS = 256
_TELL_SECONDS = 1.0
_STAY_SECONDS = 2.0  # on a draining span, after a handover that did not work
_ASK_AGAIN_SECONDS = 1.0  # a draining span that refused may have reopened
_MOVING = "the swarm is moving to this model, once its running requests have ended"

# The swarm's spans as one call can use them.
SpanFilter = Callable[[list[Holder]], list[Holder]]


class Admission:
    """One call's admission, repeated for each of its routes."""

    def __init__(
        self,
        entry: Entry,
        route: CurrentRoute,
        demand: Demand,
        log: FilteringBoundLogger,
        tell: Callable[[Waiting], None],
        span_filter: SpanFilter,
        adapter: AdapterId | None,
        *,
        new: bool,
    ) -> None:
        self._entry = entry
        self._route = route
        self._demand = demand
        self._log = log
        self._tell = tell
        self._span_filter = span_filter
        self._adapter = adapter
        self._told: str | None = None
        self._quiet_until = 0.0
        self._ticket = Ticket(new, entry.next_arrival())
        self._previous: Sequence[Hop] = route.hops
        self._waited = 0.0
        self._link_was_full = False
        self._length = 0
        self._cached: dict[Hop, int] = {}
        self._warmed: dict[Hop, int] = {}
        self._stay_until = 0.0
        self._turned_away: dict[Holder, float] = {}  # until when
        self._patience = Patience()
        self._shunned: str | None = None  # by the next route of this call alone
        self._raised: RouteFailed | None = None  # an engine's exception, until we know whose fault it was
        self.waiting_for: str | None = None
        self.ceiling = 0  # the length that the session may reach, once a route has been planned
        self.room = 0  # the length to reserve

    def grow(self) -> None:
        self.room = min(2 * self.room, self.ceiling)

    def try_elsewhere(self, failure: RouteFailed) -> None:
        """An engine raised. Only another holder of those blocks can tell a bad request from a broken peer."""
        if self._raised is not None:
            raise _unrunnable(failure, self._entry)
        self._raised = failure

    @property
    def link_wait(self) -> float:
        """The first wait is short, as other peers may have room. The second keeps its place to the end."""
        return (
            limits.QUEUE_SECONDS - limits.LINK_WAIT_SECONDS
            if self._link_was_full
            else limits.LINK_WAIT_SECONDS
        )

    async def wait_for_link(self, failure: RouteFailed) -> None:
        """A full link has kept it waiting. It gives up its room and asks again, on other peers if it can."""
        if self._link_was_full:
            raise Busy(
                f"the network had no room for this prompt within {limits.QUEUE_SECONDS:g} s, "
                f"at peer {failure.told_by(self._entry)}; try again later, or send fewer long prompts at once"
            )
        self._link_was_full = True
        self._explain("queued until the network between the peers has room")
        await self._route.close(self._log)
        self._previous = []
        self.shun(failure.peer)

    def shun(self, peer: str) -> None:
        self._shunned = peer

    def note_success(self) -> None:
        if self._raised is not None:
            self._entry.avoid(self._raised.peer)
            self._raised = None

    def usable(self) -> list[Holder]:
        """The spans that this call's next route could have."""
        return self._holders()

    def can_leave(self) -> bool:
        """Whether a route that leaves some draining span is worth trying now."""
        plan = self._plan_staying(self._holders(), set())
        return plan is not None and bool(self._leaving(plan))

    async def admit(self, tokens: list[int], open_route: Callable[[list[Hop]], Awaitable[None]]) -> None:
        """Returns once `open_route` has. A failure other than a refusal is the caller's to handle."""
        self._length, self._cached = len(tokens), self._entry.prefixes.cached(tokens, self._adapter)
        self._warmed = self._entry.warmed.cached(tokens, self._adapter)
        busy: set[str] = set()
        try:
            while True:
                plan = await self._plan(busy)
                if self._route.hops or self._entry.queue.may_try(self._ticket):
                    refuser = await self._try(plan, open_route)
                    if refuser is None:
                        return
                    if not {hop.holder for hop in plan} <= set(self._holders()):
                        continue  # it is draining, not full
                    if refuser not in busy:
                        busy.add(refuser)
                        if await self._plan(busy) != plan:
                            continue
                    busy = set()
                    if self._route.hops:
                        self._stay()
                        continue
                await self._queue()
        finally:
            self.waiting_for = self._told = None
            self._entry.leave_queue(self._ticket)

    async def _try(self, plan: list[Hop], open_route: Callable[[list[Hop]], Awaitable[None]]) -> str | None:
        """The peer that refused, if any."""
        leaving = self._leaving(plan)
        await self._route.close(self._log, keep=plan + leaving)
        held = self._route.hops if leaving else []  # unless it is a handover, one refusal releases all
        try:
            await open_route(plan)
        except RouteFailed as failure:
            if isinstance(failure, TurnedAway):
                self._turned_away[failure.holder] = trio.current_time() + _ASK_AGAIN_SECONDS
            elif failure.fault != "busy":
                if leaving:
                    self._stay()
                raise
            await self._route.close(self._log, keep=held)
            self._previous = [hop for hop in self._previous if hop.holder.peer != failure.peer]
            return failure.peer
        self._entry.leave_queue(self._ticket)
        self._ticket = self._ticket._replace(new=False)
        self._previous = plan
        self._waited, self._patience, self._shunned = 0, Patience(), None
        return None

    def _leaving(self, plan: list[Hop]) -> list[Hop]:
        """The reservations on draining spans that `plan` is to replace."""
        if trio.current_time() < self._stay_until:
            return []
        dropped = [hop for hop in self._route.hops if hop not in plan]
        staying = self._entry.staying([hop.holder for hop in dropped])
        return [hop for hop in dropped if hop.holder not in staying]

    def _stay(self) -> None:
        self._stay_until = trio.current_time() + self._entry.world.jitter(_STAY_SECONDS)

    def _holders(self) -> list[Holder]:
        now, broken = trio.current_time(), self._raised and self._raised.peer
        records = [record for record in serving(self._adapter, self._entry.usable) if record.peer != broken]
        return [
            holder
            for holder in self._span_filter(holders_of(records))
            if not (self._turned_away and self._turned_away.get(holder, 0) > now)
        ]

    def _plan_staying(self, holders: list[Holder], busy: set[str]) -> list[Hop] | None:
        if trio.current_time() < self._stay_until:
            return None
        staying = self._entry.staying(holders)
        gaps = missing_blocks((holder.span.blocks for holder in staying), self._entry.world.model.blocks)
        # One span that cannot be left must not tie the session to the others, which may be its replacements.
        needed = [hop.holder for hop in self._previous if any(overlap(hop.blocks, gap) for gap in gaps)]
        return self._plan_among(
            [h for h in holders if h in staying or h in needed] if needed else staying, self.room, busy
        )

    def _plan_among(self, holders: list[Holder], room: int, busy: set[str]) -> list[Hop] | None:
        entry, new_tokens, now = self._entry, self._demand.max_new_tokens, trio.current_time()
        expected = _USUAL_ANSWER_TOKENS if new_tokens is None else min(new_tokens + 1, _USUAL_ANSWER_TOKENS)
        penalties = entry.penalties(busy, self._shunned)
        welcome = {holder.name for holder in holders if not penalties.get(holder.peer)}
        forecast = entry.forecaster.forecast(with_spares(self._cached, self._warmed, welcome), expected, now)
        plan = plan_route(holders, entry.world.model.blocks, room, self._previous, penalties, forecast)
        # A session keeps its cuts, and so its caches. A call for hidden states has no answer to weigh.
        if plan is None or self._previous or new_tokens == 0 or self._length <= limits.STEP_TOKENS:
            return plan
        idle = [h for h in entry.staying(entry.forecaster.idle(holders, now)) if not penalties.get(h.peer)]
        work = Workload(self._length, expected, room, self._cached)
        if (wider := spread(plan, idle, work, forecast, entry.forecaster.reading(now))) != plan:
            self._log.debug("spreading a prompt", legs=len(wider))
        return wider

    async def _queue(self) -> None:
        if self._waited > limits.QUEUE_SECONDS:
            raise Busy(
                f"no route had room for {self.room} tokens within {limits.QUEUE_SECONDS:g} s; "
                "try again later, or raise --attn-cache-size on the peers"
            )
        self._explain(f"queued until the peers have cache for {self.room} tokens")
        first = self._entry.queue.may_try(self._ticket)
        started = trio.current_time()
        await self._entry.wait_in_queue(
            self._ticket, _FIRST_IN_QUEUE_SECONDS if first else _LATER_IN_QUEUE_SECONDS
        )
        self._waited += trio.current_time() - started

    async def _plan(self, busy: set[str]) -> list[Hop]:
        entry, model = self._entry, self._entry.world.model
        while True:
            await self._route.catch_up()
            holders = self._holders()
            missing = missing_blocks((holder.span.blocks for holder in holders), model.blocks)
            if not missing and (plan := self._fit(holders, busy)):
                return plan
            if self._raised is not None:
                raise _unrunnable(self._raised, entry)
            claims = loading(serving(self._adapter, entry.usable), missing, model.blocks)
            if self._patience.exhausted:
                live = {record.peer for record in entry.live}
                lost = [hop.holder.peer for hop in self._previous if hop.holder.peer not in live]
                records = serving(self._adapter, entry.live)
                way = entry.how_to_join(with_adapter=self._adapter is not None)
                raise NoRoute(why_no_route(records, missing, claims, lost, self._adapter, entry.label, way))
            awaited = bool(arriving(entry.live, entry.digest))
            reason = why_waiting(missing, claims, self._adapter, entry.label)
            self._explain(_MOVING if awaited and not claims else reason)
            await self._route.close(self._log)  # a waiting session holds nothing
            started = trio.current_time()
            await entry.wait_for_peers()
            self._patience.spend(trio.current_time() - started, claims, arriving=awaited)

    def _explain(self, reason: str) -> None:
        self.waiting_for = reason
        if reason != self._told and trio.current_time() >= self._quiet_until:
            self._told, self._quiet_until = reason, trio.current_time() + _TELL_SECONDS
            self._tell(Waiting(reason))

    def _fit(self, holders: list[Holder], busy: set[str]) -> list[Hop] | None:
        """`holders` cover every block. None if the room that the session once had is gone."""
        model, demand = self._entry.world.model, self._demand
        if not self.ceiling:
            limit = min(model.context, self._entry.settings.max_length)
            try:
                self.ceiling = length_ceiling(demand, holders, model.blocks, limit)
            except TooLong:
                outgrown = self._previous and all(hop.holder in holders for hop in self._previous)
                if self._ticket.new or outgrown:
                    raise
                return None
            self.room = first_reservation(demand, self.ceiling)
        plan = self._plan_staying(holders, busy) or self._plan_among(holders, self.room, busy)
        if plan or not demand.open_ended:
            return plan
        if (room := longest_session(holders, model.blocks, self.room)) <= self._length:
            return None
        self.room = room
        return self._plan_among(holders, room, busy)


def _unrunnable(failure: RouteFailed, entry: Entry) -> Internal:
    return Internal(f"this request could not be run by peer {failure.told_by(entry)}")
