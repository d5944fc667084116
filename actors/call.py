"""One request on its entry: validate, tokenize, route, drive, and end exactly once."""

import math
from contextlib import nullcontext

import trio

from peerd.actors.admit import Admission
from peerd.actors.answer import Answer
from peerd.actors.dht import entries_among
from peerd.actors.drive import decode, read_tokens
from peerd.actors.entry import Entry
from peerd.actors.guessing import guessing
from peerd.actors.prompt import check_request, prepare
from peerd.actors.route import Route, RouteFailed, Vacated
from peerd.protocol import events, limits
from peerd.protocol.admission import Demand, check_length
from peerd.protocol.errors import ClosedLeg, DeadlineExceeded, Internal, NoRoute, SwarmError, Unreachable
from peerd.protocol.links import Link
from peerd.protocol.messages import Accepted, Generate, SessionInfo
from peerd.protocol.model import Sampling
from peerd.protocol.reports import Stopwatch
from peerd.protocol.routing import Hop

_BACKOFF_SECONDS = 0.05


class Call:
    def __init__(self, entry: Entry, client: Link, route: Route, request: Generate) -> None:
        self.request = request
        self.ended = trio.Event()
        self._entry = entry
        self._client = client
        self._route = route
        self._log = entry.world.log.bind(session=request.session)
        self._scope = trio.CancelScope()
        self._started = trio.current_time()
        self._interruption: SwarmError | None = None
        self._answer: Answer | None = None
        self._admission: Admission | None = None
        self._last_closed: list[ClosedLeg] = []
        self._cached_tokens: int | None = None
        self._reached = 0  # the furthest position that has passed through every block
        self._watch = Stopwatch(self._started)
        self._failures = 0  # since it last moved

    def interrupt(self, error: SwarmError) -> None:
        if not self._scope.cancel_called:
            self._interruption = error
            self._scope.cancel()

    def describe(self) -> SessionInfo:
        answer, admission = self._answer, self._admission
        if admission and admission.waiting_for:
            state = f"waiting: {admission.waiting_for}"
        else:
            state = "generating" if answer and answer.completion_tokens else "reading"
        legs = self._route.describe()
        return SessionInfo(
            id=self.request.session,
            client=self._client.remote,
            state="idle" if self.ended.is_set() else state,
            seconds=round(trio.current_time() - self._started, 1),
            prompt_tokens=answer.prompt_tokens if answer else 0,
            completion_tokens=answer.completion_tokens if answer else 0,
            reserved_tokens=admission.room if admission and legs else 0,
            legs=legs,
        )

    async def run(self) -> None:
        error: SwarmError | None = Unreachable("the entry peer is stopping")
        try:
            with self._scope:
                await self._generate()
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
        keep = self._route.hops if self.request.max_length is not None else []
        started = self._admission is not None
        if self._answer and (error is None or self._answer.completion_tokens):
            self._entry.prefixes.remember(self._answer.tokens, self._route.hops)
        closed = await self._route.close(self._log, keep)
        closed = (closed or self._last_closed) if started else []
        if error is None:
            assert self._answer is not None
            self._client.send(self._answer.done(closed, self._cached_tokens or 0))
        else:
            self._client.send(events.Error(error.code, error.message, closed))
        self.ended.set()
        self._entry.wake_first()
        order = [leg.peer if leg.confirmed else f"{leg.peer} (unconfirmed)" for leg in closed]
        guesses = (
            {"accepted_guesses": self._answer.accepted} if self._answer and self._answer.accepted else {}
        )
        ending, prompt_tokens = (
            error.code if error else "done",
            self._answer.prompt_tokens if self._answer else 0,
        )
        self._log.info("session ended", ending=ending, closed=order, **guesses)
        self._entry.settings.report(self._watch.report(ending, prompt_tokens, self._cached_tokens or 0))

    async def _generate(self) -> None:
        request, entry, model = self.request, self._entry, self._entry.world.model
        self._log.info("session started", client=self._client.remote, resumed=request.resumed)
        check_request(request, model)
        for peer in request.lost:  # or we might wait out the same silence again
            entry.avoid(peer)
        self._scope.deadline = self._started + (request.options.timeout or math.inf)
        prepared, options = await prepare(request, entry), request.options
        prompt = prepared.ids
        demand = Demand(
            len(request.history) + len(prompt),
            options.max_new_tokens,
            request.max_length,
            options.token_ceiling,
        )
        check_length(demand, model.context, entry.settings.max_length)
        answer = self._answer = Answer(request, prompt, entry.settings.text, model.end_tokens)
        has_run = request.resumed or bool(request.history) or self._route.has_opened
        admission = self._admission = Admission(
            entry, self._route, demand, self._log, self._client.send, new=not has_run
        )
        self._route.can_leave = admission.can_leave
        self._client.send(Accepted(prompt, entries_among(entry.live), prepared.grammar, prepared.form))
        sampling = options.sampling(model.sampling, prepared.grammar, answer.start)

        async def open_route(plan: list[Hop]) -> None:
            await self._route.open(plan, request.session, answer.tokens, admission.room, sampling)

        announced: list[Hop] = []
        while True:
            try:
                await admission.admit(answer.tokens, open_route)
                if announced != self._route.hops:
                    announced = self._route.hops
                    self._announce()
                answer.ceiling = admission.ceiling
                await self._drive(answer, admission.room, sampling)
                if answer.finish:
                    return
                admission.grow()
                await self._route.close(self._log, keep=self._route.hops)
            except Vacated:
                await self._route.close(self._log, keep=self._route.hops)
            except RouteFailed as failure:
                announced = []
                if failure.fault == "request":
                    admission.try_elsewhere(failure)
                await self._recover(failure)

    def _announce(self) -> None:
        legs = self._route.describe()
        self._watch.note_route(trio.current_time())
        self._client.send(events.Route(self.request.session, legs))
        self._log.info("route opened", legs=[f"{leg.start}:{leg.end} {leg.peer}" for leg in legs])
        if self._cached_tokens is None:
            self._cached_tokens = self._route.known

    async def _recover(self, failure: RouteFailed) -> None:
        """Survivors keep their reservations, so that nothing evicts their caches before the next route."""
        self._log.warning("route failed", reason=str(failure))
        self._last_closed = await self._route.close(self._log, keep=self._route.hops)
        self._failures += 1
        if self._failures >= limits.FAILURES_WITHOUT_PROGRESS:
            raise NoRoute(f"{self._failures} routes in a row failed, the last at {failure}")
        await trio.sleep(self._entry.world.jitter(_BACKOFF_SECONDS * (self._failures - 1)))

    async def _drive(self, answer: Answer, room: int, sampling: Sampling) -> None:
        route, tokens = self._route, answer.tokens
        first = await read_tokens(route, tokens, 0 if answer.finish else 1, self._note_reached)
        allowed = self.request.options.speculate and all(hop.holder.span.rewinds for hop in route.hops)
        draft = self._entry.settings.draft
        with guessing(tokens, room, sampling, draft, self._log) if allowed else nullcontext() as guesser:
            await decode(route, answer, first, room, guesser, self._emit)

    def _note_reached(self, position: int) -> None:
        if position > self._reached and self._answer and not self._answer.completion_tokens:
            self._reached, self._failures = position, 0
            self._client.send(events.Progress(position, self._answer.prompt_tokens))

    def _emit(self, token: events.Token) -> None:
        assert self._admission is not None and self._answer is not None
        self._admission.note_token()
        self._failures = 0
        self._watch.note_token(trio.current_time())
        self._client.send(token)
        if (cut := self.request.cut) and cut.after == self._answer.completion_tokens and not token.finish:
            failure = self._route.cut(cut.block)
            self._admission.shun(failure.peer)
            raise failure
