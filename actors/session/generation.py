"""A call that generates text: validate, tokenize, then drive tokens round each route."""

from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

import msgspec
import trio

from peerd.actors.session.admit import Admission
from peerd.actors.session.answer import Answer
from peerd.actors.session.call import Call
from peerd.actors.session.drive import decode
from peerd.actors.session.entry import Entry
from peerd.actors.session.guessing import guessing
from peerd.actors.session.prompt import check_request, prepare
from peerd.actors.session.prompt_scores import PromptScorer
from peerd.actors.session.reading import read_tokens
from peerd.actors.session.route import CurrentRoute
from peerd.actors.session.spares import Followable, Spares
from peerd.protocol import limits
from peerd.protocol.errors import ClosedLeg, SwarmError
from peerd.protocol.lifetime import running
from peerd.protocol.membership.records import entries_among
from peerd.protocol.model import AdapterId, Sampling
from peerd.protocol.requests import events
from peerd.protocol.requests.chat import ReplyForm
from peerd.protocol.routes.adapter_names import choose_adapter
from peerd.protocol.routes.admission import Demand, check_length
from peerd.protocol.routes.last_leg import (
    check_last_holders,
    ending_on_newer,
    newer_options,
    older_last_holders,
)
from peerd.protocol.routes.routing import Holder, Hop
from peerd.protocol.wire.links import Link
from peerd.protocol.wire.messages import Accepted, Generate, OpenLeg


class Generation(Call[Generate]):
    def __init__(self, entry: Entry, client: Link, route: CurrentRoute, request: Generate) -> None:
        super().__init__(entry, client, route, request, keeps=request.max_length is not None)
        self._answer: Answer | None = None
        self._adapter: AdapterId | None = None
        self._scorer: PromptScorer | None = None

    @property
    def prompt_tokens(self) -> int:
        return self._answer.prompt_tokens if self._answer else 0

    def _done(self, closed: list[ClosedLeg]) -> events.Done:
        assert self._answer is not None
        return self._answer.done(closed, self._cached_tokens or 0)

    async def _end(self, error: SwarmError | None) -> None:
        if (answer := self._answer) and (error is None or answer.completion_tokens):
            self._entry.prefixes.remember(answer.tokens, self._route.hops, self._adapter)
            self._log = self._log.bind(accepted_guesses=answer.accepted) if answer.accepted else self._log
            self._log = self._log.bind(steps_ahead=answer.steps_ahead) if answer.steps_ahead else self._log
        await super()._end(error)

    async def _serve(self) -> None:
        request, entry, model = self.request, self._entry, self._entry.world.model
        check_request(request, model)
        adapter = self._adapter = choose_adapter(request.options.adapter, request.adapter_digest, entry.live)
        digest = adapter.digest if adapter else None
        self._limit_time(request.options.timeout)
        prepared, options = await prepare(request, entry), request.options
        prompt = prepared.ids
        demand = Demand(
            len(request.history) + len(prompt),
            options.max_new_tokens,
            request.max_length,
            options.token_ceiling,
        )
        check_length(demand, model.context, entry.settings.max_length)
        begin = partial(Answer, request, prepared, entry.settings.text, model)
        read_again = request.answered if request.form != ReplyForm() else request.unsettled
        slow = read_again > limits.STEP_TOKENS
        answer = self._answer = await entry.settings.offload(begin) if slow else begin()
        if (rivals := options.prompt_logprobs) is not None:
            start = len(request.history) - request.unscored
            self._scorer = PromptScorer(answer.tokens, start, rivals, entry.settings.text, self._client.send)
        sampling = self._sampling(answer, prepared.grammar)
        admission = self._admit(
            demand,
            new=not (request.resumed or request.history),
            span_filter=self._ending_on_newer
            if self._scorer or sampling != sampling.for_any_wire()
            else list,
            adapter=adapter,
        )
        self._client.send(
            Accepted(prompt, entries_among(entry.live), prepared.grammar, prepared.form, digest, entry.digest)
        )

        def amend(opening: OpenLeg) -> OpenLeg:
            if opening.next:
                return msgspec.structs.replace(opening, adapter=digest, sampling=sampling.for_any_wire())
            scoring = self._scorer.scoring if self._scorer else None
            return msgspec.structs.replace(opening, adapter=digest, scoring=scoring)

        async def open_route(plan: list[Hop]) -> None:
            await self._route.open(plan, request.session, answer.tokens, admission.room, sampling, amend)

        async def drive() -> bool:
            answer.ceiling = admission.ceiling
            async with self._followed_by_spares(answer, admission):
                await self._drive(answer, admission.room, sampling)
            return answer.finish is not None

        await self._see_through(admission, answer.tokens, open_route, drive)

    def _followed_by_spares(self, answer: Answer, admission: Admission) -> AbstractAsyncContextManager[None]:
        if admission.room < limits.SPARE_TOKENS:
            return nullcontext()
        session, room = self.request.session, admission.room
        call = Followable(session, answer.tokens, answer.start, room, self._adapter, admission.usable)
        self._spares = Spares(self._entry, self._route, call, self._log)
        return running(self._spares.run)

    def _sampling(self, answer: Answer, grammar: str | None) -> Sampling:
        options, live, model = self.request.options, self._entry.live, self._entry.world.model
        sampling = options.sampling(model.sampling, grammar, answer.start)
        sampling = msgspec.structs.replace(sampling, bans=sampling.bans + answer.bans)
        common = sampling.for_any_wire()
        if asked := newer_options(options, penalizes=sampling.repetition_penalty != 1):
            check_last_holders(live, model.blocks, asked)
        elif sampling != common and (older := older_last_holders(live, model.blocks)):
            # A swarm that served this request before must not stop serving it because its entry was upgraded.
            self._log.warning("some of the checkpoint's sampling defaults wait for an upgrade", of=older)
            return common
        return common if sampling == common else sampling

    def _ending_on_newer(self, holders: list[Holder]) -> list[Holder]:
        return ending_on_newer(holders, self._entry.live, self._entry.world.model.blocks)

    async def _drive(self, answer: Answer, room: int, sampling: Sampling) -> None:
        route, tokens = self._route, answer.tokens
        scorer = self._scorer if self._scorer and self._scorer.pending else None
        first = await read_tokens(route, tokens, 0 if answer.finish else 1, self._note_reached, scorer)
        allowed = self.request.options.speculate and all(hop.holder.span.rewinds for hop in route.hops)
        guesses = guessing(tokens, room, sampling, self._entry, route, self._log)
        with guesses if allowed else nullcontext() as guesser:
            await decode(route, answer, first, room, guesser, self._emit)

    def _note_reached(self, position: int) -> None:
        if self._spares:
            self._spares.note_passed(position)
        if not self._watch.tokens and self._note_progress(position):
            self._client.send(events.Progress(position, self.prompt_tokens))

    def _emit(self, token: events.Token) -> None:
        assert self._admission is not None and self._answer is not None
        self._admission.note_success()
        self._failures = 0
        self._watch.note_token(trio.current_time())
        self._client.send(token)
        if self._spares:
            self._spares.note_passed(len(self._answer.tokens) - 1)
        if (cut := self.request.cut) and cut.after == self._answer.completion_tokens and not token.finish:
            failure = self._route.cut(cut.block)
            self._admission.shun(failure.peer)
            raise failure
