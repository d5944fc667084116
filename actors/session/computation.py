"""A call that carries hidden states forward, or their gradients back. The entry only relays them."""

from functools import partial

import msgspec
import trio

from peerd.actors.session.call import Call
from peerd.actors.session.entry import Entry
from peerd.actors.session.route import CurrentRoute
from peerd.protocol import limits
from peerd.protocol.errors import ClosedLeg, InvalidRequest, TooLong
from peerd.protocol.model import Blocks, Sampling, Tensor
from peerd.protocol.requests.events import Done
from peerd.protocol.requests.hidden_states import (
    Compute,
    Fetch,
    Forward,
    Restart,
    Rows,
    check_tensor,
    steps_between,
)
from peerd.protocol.routes.adapter_names import serving
from peerd.protocol.routes.admission import Demand, check_length
from peerd.protocol.routes.batch_room import check_batch
from peerd.protocol.routes.block_ranges import holders_for, real_hops
from peerd.protocol.routes.routing import Hop, holders_of
from peerd.protocol.wire.links import Link, send_paced
from peerd.protocol.wire.messages import NextLeg, OpenLeg, Step

_BACK_TO_ENTRY = NextLeg("entry", "entry", None)


class Computation(Call[Compute]):
    def __init__(self, entry: Entry, client: Link, route: CurrentRoute, request: Compute) -> None:
        direction = request.direction
        super().__init__(
            entry, client, route, request, keeps=isinstance(direction, Forward) and direction.keep
        )
        self._rows = len(direction.ids) if isinstance(direction, Forward) else sum(direction.lengths)
        self._deliver, self._delivered = trio.open_memory_channel[Rows](1)

    @property
    def prompt_tokens(self) -> int:
        return self._rows

    def take(self, rows: Rows) -> None:
        try:
            self._deliver.send_nowait(rows)
        except trio.WouldBlock:
            self.interrupt(InvalidRequest("the client sent rows that nobody had asked for"))

    def _done(self, closed: list[ClosedLeg]) -> Done:
        return Done("stop", "", self._rows, 0, closed, self._cached_tokens or 0)

    async def _serve(self) -> None:
        request, direction, world = self.request, self.request.direction, self._entry.world
        self._limit_time(request.timeout)
        whole = Blocks(0, world.model.blocks)
        if not whole.covers(request.blocks):
            raise InvalidRequest(f"blocks {request.blocks} are not some of this model's, {whole}")
        if self._rows <= (direction.wanted if isinstance(direction, Forward) else 0):
            raise InvalidRequest("there are no rows to compute; give at least one")
        if isinstance(direction, Forward):
            ids, demand, adapter = (
                direction.ids,
                Demand(self._rows, 0, direction.max_length),
                direction.adapter,
            )
        else:
            ids, demand, adapter = [], Demand(self._rows, 0, None), None
        check_length(demand, world.model.context, self._entry.settings.max_length)
        span_filter = partial(holders_for, request, whole.end, world.contact)
        if isinstance(direction, Forward) and direction.batch > 1 and not request.resumed:
            holders = span_filter(holders_of(serving(adapter, self._entry.usable)))
            check_batch(holders, whole.end, direction.batch, direction.max_length or self._rows)
        admission = self._admit(demand, new=not request.resumed, span_filter=span_filter, adapter=adapter)

        async def open_route(plan: list[Hop]) -> None:
            await self._route.open(
                real_hops(plan), request.session, ids, admission.room, Sampling(), self._amend
            )

        async def drive() -> bool:
            self._client.send(Restart(self._route.describe()))
            await (self._forward(direction) if isinstance(direction, Forward) else self._backward())
            admission.note_success()
            return True

        await self._see_through(admission, ids, open_route, drive)

    def _amend(self, opening: OpenLeg) -> OpenLeg:
        direction = self.request.direction
        if isinstance(direction, Forward):
            upstream = f"from {self.request.blocks.start} {opening.upstream}"
            adapter = direction.adapter.digest if direction.adapter else None
            return msgspec.structs.replace(
                opening, next=_BACK_TO_ENTRY, upstream=upstream, scope=direction.scope, adapter=adapter
            )
        return msgspec.structs.replace(opening, next=_BACK_TO_ENTRY, backward=direction.lengths)

    async def _fetch(self, wanted: Fetch) -> Rows:
        self._client.send(wanted)
        rows = await self._delivered.receive()
        if (rows.gradient, rows.block, rows.position) != (wanted.gradient, wanted.block, wanted.start):
            raise InvalidRequest("the client sent other rows than were asked for")
        name = "the gradient" if rows.gradient else "the hidden state"
        check_tensor(name, rows.values, rows=wanted.end - wanted.start, width=self._width)
        return rows

    @property
    def _width(self) -> int:
        """0 in the moment between losing every holder and noticing."""
        return next((load.span.cache.width for record in self._entry.live for load in record.spans), 0)

    def _check_answer(self, index: int, values: Tensor | None, position: int, wanted: range) -> None:
        """A wrong answer is the leg's fault, which another route may mend."""
        try:
            if wanted and (values is None or position != wanted.start):
                raise InvalidRequest(f"positions {wanted.start}:{wanted.stop} are missing")
            if values:
                check_tensor("its tensor", values, rows=len(wanted), width=self._width)
        except InvalidRequest as error:
            raise self._route.blame(index, f"it answered wrongly: {error.message}") from None

    async def _forward(self, direction: Forward) -> None:
        """As with a prompt, a window of steps is in the ring, and each leg computes only what it lacks."""
        route, legs = self._route, self._route.describe()
        tapped = [direction.taps != "last"] * (len(legs) - 1) + [True]
        lacking = [leg.cached for leg in legs[1:]] + [self._rows]
        needed = [min(at, direction.wanted) if tap else at for at, tap in zip(lacking, tapped, strict=True)]
        steps = steps_between(min(route.known, direction.wanted), self._rows)
        awaited = [iter(steps) for _ in legs]
        sent = returned = 0
        while returned < len(steps):
            while sent < min(len(steps), returned + limits.WINDOW_STEPS):
                start, end = steps[sent]
                hidden: Tensor | None = None
                if end > legs[0].cached:
                    hidden = (await self._fetch(Fetch(False, legs[0].start, start, end))).values
                await route.send(
                    0, Step(route.leg_id(0), start, direction.ids[start:end], (needed[0],), 0, hidden, start)
                )
                sent += 1
            index, step = await route.answer(Step)
            start, end = next(awaited[index], (self._rows, self._rows))
            self._check_answer(
                index, step.hidden, step.hidden_position, range(max(start, needed[index]), end)
            )
            if tapped[index] and step.hidden:
                await send_paced(
                    self._client, Rows(False, legs[index].end, step.hidden_position, step.hidden)
                )
            if (index := index + 1) < len(legs):
                await route.send(
                    index, msgspec.structs.replace(step, leg=route.leg_id(index), known=(needed[index],))
                )
            else:
                returned += 1
                self._note_progress(step.position + len(step.ids))

    async def _backward(self) -> None:
        """From the last leg to the first. The client holds each one's result before the next needs it."""
        route, steps = self._route, steps_between(0, self._rows)
        if self._rows * self._width > limits.BACKWARD_VALUES:
            most = limits.BACKWARD_VALUES // self._width
            raise TooLong(f"a backward pass of {self._rows} positions is over the limit of {most}; use fewer")
        for index, leg in reversed(list(enumerate(route.describe()))):
            for start, end in steps:
                await route.send(index, await self._fetch(Fetch(False, leg.start, start, end)))
                await route.send(index, await self._fetch(Fetch(True, leg.end, start, end)))
            for start, end in steps:
                sender, rows = await route.answer(Rows)
                position = rows.position if sender == index else -1
                self._check_answer(sender, rows.values, position, range(start, end))
                await send_paced(self._client, Rows(True, leg.start, start, rows.values))
