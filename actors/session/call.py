"""One request on its entry: it is admitted, tries route after route, and ends exactly once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from peerd.actors.session.admit import Admission, SpanFilter
from peerd.actors.session.entry import Entry
from peerd.actors.session.route import CurrentRoute, RouteFailed, Vacated
from peerd.actors.session.spares import Spares
from peerd.protocol import limits
from peerd.protocol.errors import (
    ClosedLeg,
    DeadlineExceeded,
    Internal,
    InvalidRequest,
    NoRoute,
    SwarmError,
    Unreachable,
)
from peerd.protocol.model import AdapterId
from peerd.protocol.requests import events
from peerd.protocol.requests.chat import SCHEMA_TOO_COMPLEX
from peerd.protocol.requests.hidden_states import Compute
from peerd.protocol.requests.reports import Stopwatch
from peerd.protocol.routes.admission import Demand
from peerd.protocol.routes.routing import Hop
from peerd.protocol.wire.links import Link
from peerd.protocol.wire.messages import Generate, SessionInfo, Vacate

_BACKOFF_SECONDS = 0.05

Request = TypeVar("Request", Generate, Compute)


class Call(ABC, Generic[Request]):
    def __init__(
        self, entry: Entry, client: Link, route: CurrentRoute, request: Request, *, keeps: bool
    ) -> None:
        """One that `keeps` leaves its reservations for its session's next call."""
        self.request: Request = request
        self._keeps = keeps
        self.ended = trio.Event()
        self._entry = entry
        self._client = client
        self._route = route
        self._log = entry.world.log.bind(session=request.session)
        self._scope = trio.CancelScope()
        self._started = trio.current_time()
        self._interruption: SwarmError | None = None
        self._admission: Admission | None = None
        self._spares: Spares | None = None  # of its latest route
        self._last_closed: list[ClosedLeg] = []
        self._cached_tokens: int | None = None
        self._reached = 0  # the furthest position that has passed through every block
        self._watch = Stopwatch(self._started)
        self._failures = 0  # since it last moved

    @property
    @abstractmethod
    def prompt_tokens(self) -> int: ...

    @abstractmethod
    async def _serve(self) -> None: ...

    @abstractmethod
    def _done(self, closed: list[ClosedLeg]) -> events.Done: ...

    def interrupt(self, error: SwarmError) -> None:
        if not self._scope.cancel_called:
            self._interruption = error
            self._scope.cancel()

    def describe(self) -> SessionInfo:
        admission = self._admission
        if admission and admission.waiting_for:
            state = f"waiting: {admission.waiting_for}"
        else:
            state = "generating" if self._watch.tokens else "reading"
        legs = self._route.describe()
        return SessionInfo(
            id=self.request.session,
            client=self._client.remote,
            state="idle" if self.ended.is_set() else state,
            seconds=round(trio.current_time() - self._started, 1),
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self._watch.tokens,
            reserved_tokens=admission.room if admission and legs else 0,
            legs=legs,
            spares=self._spares.describe() if self._spares else [],
        )

    async def run(self) -> None:
        error: SwarmError | None = Unreachable("the entry peer is stopping")
        self._log.info("session started", client=self._client.remote, resumed=self.request.resumed)
        for peer in self.request.lost:  # or we might wait out the same silence again
            self._entry.avoid(peer)
        try:
            with self._scope:
                await self._serve()
            error = self._why_interrupted() if self._scope.cancelled_caught else None
        except SwarmError as failure:
            error = failure
        except Exception as bug:
            self._log.exception("session crashed")
            error = Internal(f"the entry peer failed on this request: {type(bug).__name__}; see its log")
        finally:
            with trio.CancelScope(shield=True):
                await self._end(error)

    def _why_interrupted(self) -> SwarmError:
        return self._interruption or DeadlineExceeded("the request was not done within its timeout")

    async def _end(self, error: SwarmError | None) -> None:
        """Every ending takes this path, whatever its cause."""
        closed = await self._route.close(self._log, self._route.hops if self._keeps else [])
        closed = (closed or self._last_closed) if self._admission else []
        self._client.send(events.Error(error.code, error.message, closed) if error else self._done(closed))
        self.ended.set()
        self._entry.wake_first()
        ending = error.code if error else "done"
        order = [leg.peer if leg.confirmed else f"{leg.peer} (unconfirmed)" for leg in closed]
        self._log.info("session ended", ending=ending, closed=order)
        self._entry.settings.report(self._watch.report(ending, self.prompt_tokens, self._cached_tokens or 0))

    def _limit_time(self, timeout: float | None) -> None:
        self._scope.deadline = self._started + (timeout or math.inf)

    def _admit(
        self, demand: Demand, *, new: bool, span_filter: SpanFilter = list, adapter: AdapterId | None = None
    ) -> Admission:
        new = new and not self._route.has_opened
        self._admission = Admission(
            self._entry, self._route, demand, self._log, self._client.send, span_filter, adapter, new=new
        )
        self._route.can_leave = self._can_leave
        return self._admission

    def _can_leave(self, notice: Vacate) -> bool:
        assert self._admission is not None
        if notice.may_wait and self._spares and self._spares.warming_successor():
            return False
        return self._admission.can_leave()

    async def _see_through(
        self,
        admission: Admission,
        tokens: list[int],
        open_route: Callable[[list[Hop]], Awaitable[None]],
        drive: Callable[[], Awaitable[bool]],
    ) -> None:
        """`drive` returns True when the call is done, and False when it has filled its reservation."""
        announced: list[Hop] = []
        while True:
            try:
                self._route.link_wait = admission.link_wait if self._may_turn_away() else None
                await admission.admit(tokens, open_route)
                if announced != self._route.hops:
                    announced = self._route.hops
                    self._announce()
                if await drive():
                    return
                admission.grow()
                await self._route.close(self._log, keep=self._route.hops)
            except Vacated:
                await self._route.close(self._log, keep=self._route.hops)
            except RouteFailed as failure:
                announced = []
                if failure.fault == "schema":
                    raise InvalidRequest(SCHEMA_TOO_COMPLEX) from None
                if failure.fault == "request":
                    admission.try_elsewhere(failure)
                if failure.fault == "busy" and self._may_turn_away():
                    await admission.wait_for_link(failure)
                else:
                    await self._recover(failure)

    def _may_turn_away(self) -> bool:
        """A request that has begun, here or at another entry, waits for a full link as long as it takes."""
        return not self._reached and not self.request.resumed

    def _announce(self) -> None:
        legs = self._route.describe()
        self._watch.note_route(trio.current_time())
        self._client.send(events.Route(self.request.session, legs))
        spans = [f"{leg.start}:{leg.end} {leg.peer}" for leg in legs]
        self._log.info("route opened", legs=spans, names=[leg.name for leg in legs])
        if self._cached_tokens is None:
            self._cached_tokens = self._route.known

    async def _recover(self, failure: RouteFailed) -> None:
        """Survivors keep their reservations, so that nothing evicts their caches before the next route."""
        self._log.warning("route failed", name=self._entry.names.get(failure.peer), reason=str(failure))
        self._last_closed = await self._route.close(self._log, keep=self._route.hops)
        self._failures += 1
        if self._failures >= limits.FAILURES_WITHOUT_PROGRESS:
            last = failure.told_by(self._entry)
            raise NoRoute(f"{self._failures} routes in a row failed, the last at {last}")
        await trio.sleep(self._entry.world.jitter(_BACKOFF_SECONDS * (self._failures - 1)))

    def _note_progress(self, position: int) -> bool:
        """Whether that is further than any route has come."""
        if further := position > self._reached:
            self._reached, self._failures = position, 0
        return further
