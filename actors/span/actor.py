"""The span actor. It owns some blocks, their cache budget and the steps that wait for them."""

from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec
import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.span.backward_leg import BackwardLeg
from peerd.actors.span.following import Following, Host, Turn
from peerd.actors.span.grammars import Grammars
from peerd.actors.span.leg import Leg
from peerd.actors.span.lending import Lending
from peerd.actors.span.schedule import Schedule
from peerd.actors.span.turn import Failure, run_turn
from peerd.actors.world import Compilers, Offload, Result, World
from peerd.protocol import limits
from peerd.protocol.engine import Engine, EngineLost, Outcome, Work
from peerd.protocol.membership.records import SpanInfo, SpanLoad
from peerd.protocol.requests.hidden_states import Rows
from peerd.protocol.span.ledger import CacheEdit, CacheKey, Ledger, Slot
from peerd.protocol.span.leg_state import LegEvent, LegState
from peerd.protocol.span.openings import objection_to
from peerd.protocol.waiting import ParkingSpace
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import (
    CloseLeg,
    Halt,
    LegClosed,
    LegFailed,
    LegOpened,
    LinkLost,
    Message,
    OpenLeg,
    Step,
    Vacate,
)

_WATCH_SECONDS = 10
_DEFERRED_MESSAGES = 8
_VACATE_SECONDS = 0.5
_WARMING_SHARE = 0.75  # of a drain's time; the rest is for the handover


class SpanActor:
    def __init__(
        self,
        world: World,
        engine: Engine,
        compute: Offload,
        compilers: Compilers,
        *,
        cache_bytes: int,
        max_length: int,
        device: str = "cpu",
    ) -> None:
        info = engine.info
        self.info = SpanInfo(
            service=f"span/{info.blocks.start}-{info.blocks.end}",
            blocks=info.blocks,
            path=info.path,
            quantization=info.quantization,
            precision=info.precision,
            rewinds=info.rewinds,
            cache=info.cache,
            cache_bytes=cache_bytes,
            max_length=max_length,
            device=device,
            backward=info.backward,
            adapters=info.adapters,
            divisible=info.divisible,
        )
        self.ledger = Ledger(cache_bytes, info.cache, engine.new_cache, rewinds=info.rewinds)
        self._world = world
        self._engine = engine
        self._compute = compute
        self._mailbox = Mailbox(self._take_step)
        self._dht = world.link_to_dht(self._mailbox)
        self._legs: dict[Link, Leg] = {}  # by control link
        self._edits: list[CacheEdit] = []
        self._backward: deque[BackwardLeg] = deque()  # those that have all their rows
        self._idle = ParkingSpace()
        self._schedule = Schedule(
            info.blocks.count, world.model.blocks, info.cache.output_bytes, self._idle.unpark
        )
        self._grammars = Grammars(engine, compilers, self._idle.unpark)
        self._turn_seconds: int | None = None  # of the running turn, counted by the watchdog
        self._withdrawn = False
        self._last_sessions: set[str] | None = None  # while it drains, the only ones that it serves
        self._emptied = trio.lowlevel.ParkingLot()
        host = Host(
            self.info,
            self.ledger,
            self._schedule,
            self._mailbox,
            run=self._run_aside,
            owe=self._owe,
            wake=self._idle.unpark,
            report=self._report,
            refusal=lambda: self._outage if self._last_sessions is None else "it is draining",
        )
        self._following = Following(world, host)
        self._lending = Lending(host, self._following.slot_of)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            try:
                with self._world.network.serve(self.info.service, lambda _: self._mailbox):
                    nursery.start_soon(self._take_turns)
                    nursery.start_soon(self._watch_engine)
                    self._report()
                    task_status.started()
                    while True:
                        self._handle(*await self._mailbox.receive())
            finally:
                self._dht.close()
                self._following.end_all("the span is stopping")
                for leg in self._schedule.legs.values():
                    self._stop(leg)

    async def drain(self, seconds: float) -> bool:
        """Takes no new session until `reopen`, and asks its own to leave. False if some are still here."""
        if self._last_sessions is None:
            self._last_sessions = {leg.opening.session for leg in self._legs.values()}
            self._following.end_all("it is draining")
            self._report()
        warm_until = trio.current_time() + seconds * _WARMING_SHARE
        with trio.move_on_after(seconds):
            while self._legs:
                may_wait = trio.current_time() + _VACATE_SECONDS < warm_until
                for link in self._legs:
                    link.send(Vacate(may_wait))  # again and again, as a spare may appear
                with trio.move_on_after(_VACATE_SECONDS):
                    await self._emptied.park()
        return not self._legs

    def reopen(self) -> None:
        self._last_sessions = None
        self._report()

    def _take_step(self, link: Link, message: Message) -> bool:
        """Queueing a step is safe from any task, and saves each token a round of the loop."""
        if taken := isinstance(message, Step):
            self._handle(link, message)
        return taken

    def _handle(self, link: Link, message: Message) -> None:
        leg = self._legs.get(link)
        match message:
            case Step():
                # A step for any other id comes from a route that has ended.
                if addressee := self._schedule.legs.get(message.leg):
                    addressee.queue(message)
                    self._idle.unpark()
            case Rows() if isinstance(leg, BackwardLeg):
                if leg.take(message):
                    self._backward.append(leg)
                    self._idle.unpark()
            case Halt():
                if leg:
                    leg.halt()
                    self._idle.unpark()
            case _ if not leg and (
                self._following.takes(link, message) or self._lending.takes(link, message)
            ):
                pass
            case _ if leg and leg.running:
                self._defer(leg, message)
            case OpenLeg():
                self._open_leg(link, message, leg)
            case CloseLeg(keep):
                if leg:
                    self._close(leg, keep=keep)
                link.send(LegClosed())
            case LinkLost() if leg:
                self._close(leg, keep=False)
            case LinkLost(reason):
                for sender in self._schedule.legs.values():
                    if sender.onward is link:
                        sender.fail("link", reason)
            case _:
                link.fail(f"a span does not take {type(message).__name__}")

    def _defer(self, leg: Leg, message: Message) -> None:
        """A cache is released only after the engine call that uses it has returned."""
        leg.halt()
        if len(leg.deferred) < _DEFERRED_MESSAGES or isinstance(message, LinkLost):
            leg.deferred.append(message)
        else:
            leg.control.fail("too many messages for a closing leg")

    def _open_leg(self, link: Link, opening: OpenLeg, kept: Leg | None) -> None:
        log = self._world.log.bind(session=opening.session, leg=opening.leg, blocks=str(opening.blocks))
        if reason := self._objection(opening, kept):
            link.send(LegFailed("peer", reason))
            return
        if self._last_sessions is not None and opening.session not in self._last_sessions:
            link.send(LegFailed("draining", "it takes no new sessions"))
            return
        self._legs.pop(link, None)
        leg = (self._backward_leg if opening.backward else self._forward_leg)(link, opening, kept, log)
        if kept:
            self.ledger.forget_private(kept.slot.key)
            self._owe(self.ledger.trimming(kept.slot))
        if leg is None:
            self._report()
            link.send(LegFailed("busy", f"no room for {opening.reserve} tokens"))
            return
        self._legs[link] = self._schedule.legs[opening.leg] = leg
        self._grammars.compile_for(leg, self._nursery)
        self._report()
        link.send(LegOpened(len(leg.slot.ids), self._load))
        log.info("leg opened", reserved_tokens=opening.reserve, cached_tokens=len(leg.slot.ids))

    def _forward_leg(
        self, link: Link, opening: OpenLeg, kept: Leg | None, log: FilteringBoundLogger
    ) -> Leg | None:
        key = CacheKey(opening.blocks, opening.upstream, opening.scope, opening.adapter)
        reservation = self.ledger.reserve(key, opening.tokens, opening.reserve, kept.slot if kept else None)
        if reservation is None:
            return None
        slot, edit = reservation
        self._owe(edit)
        onward = None
        if opening.next and opening.next.contact:
            onward = self._world.network.open(opening.next.contact, opening.next.service, self._mailbox)
        return Leg(link, onward, msgspec.structs.replace(opening, tokens=[]), slot, log)

    def _backward_leg(
        self, link: Link, opening: OpenLeg, kept: Leg | None, log: FilteringBoundLogger
    ) -> Leg | None:
        assert self.info.backward is not None
        if kept:
            self.ledger.release(kept.slot)
        least = self.info.backward.size(opening.blocks.count, opening.reserve)
        slot = self.ledger.reserve_bytes(CacheKey(opening.blocks, ""), least)
        return BackwardLeg(link, None, opening, slot, log, width=self.info.cache.width) if slot else None

    def _owe(self, edit: CacheEdit | None) -> None:
        if edit is not None:
            self._edits.append(edit)
            self._idle.unpark()

    def _objection(self, opening: OpenLeg, kept: Leg | None) -> str | None:
        if reason := objection_to(opening, self.info, self._world.model):
            return reason
        if opening.leg in self._schedule.legs or (kept and kept.state is not LegState.CLOSED):
            return "that leg is already open"
        return self._outage

    def _stop(self, leg: Leg) -> None:
        leg.halt()
        if leg.onward:
            leg.onward.close()

    def _close(self, leg: Leg, *, keep: bool) -> None:
        if leg.state is not LegState.CLOSED:
            self._stop(leg)
            leg.note(LegEvent.CLOSE)
            del self._schedule.legs[leg.opening.leg]
            self._grammars.forget(leg)
        if not keep:
            del self._legs[leg.control]
            self.ledger.release(leg.slot)
            self.ledger.forget_private(leg.slot.key)
            self._owe(self.ledger.trimming(leg.slot))
        if not self._legs:
            self._emptied.unpark_all()
        self._report()
        leg.log.info("leg closed", reservation="kept" if keep else "released")

    @property
    def _load(self) -> SpanLoad:
        return SpanLoad(
            self.info,
            len(self._schedule.legs),
            self.ledger.reserved_bytes,
            self.ledger.cached_bytes,
            self._schedule.pace.decoding,
            draining=self._last_sessions is not None,
            spares=self._following.progress,
            reading=self._schedule.reading.seconds_per_block,
        )

    def _report(self) -> None:
        self._dht.send(self._load)

    async def _take_turns(self) -> None:
        while True:
            if (due := self._schedule.stragglers_due()) > trio.current_time():
                with trio.move_on_at(due):
                    await self._idle.park()
                continue
            batch = self._schedule.choose()
            if batch or self._edits:
                await self._run(batch)
            elif not self._backward and not self._turn_for_spares():
                await self._idle.park()
            if self._backward:  # a slice between two turns, so that neither kind starves the other
                await self._run_backward(self._backward[0])
            await self._run_for_spares()

    def _turn_for_spares(self) -> Turn | None:
        """Until its edits are done, a cache does not hold what its slot says."""
        return None if self._edits else self._lending.next_turn() or self._following.next_turn()

    async def _run_for_spares(self) -> None:
        if turn := self._turn_for_spares():
            await turn()

    async def _run_aside(self, slot: Slot, work: Work) -> Outcome | None:
        try:
            outcomes, failures = await self._watched(partial(run_turn, self._engine, [], {slot: work}))
        except EngineLost as error:
            self._lose_caches(str(error))
            return None
        if failures and not work.outputs:  # a failure to read a leg's cache is only the spare's
            self._contain(failures)
            self._report()
        return outcomes.get(slot)

    async def _run(self, batch: dict[Leg, Work]) -> None:
        edited, edits, self._edits = bool(self._edits), self._edits, []
        works = {leg.slot: work for leg, work in batch.items()}
        started = trio.current_time()
        try:
            outcomes, failures = await self._watched(partial(run_turn, self._engine, edits, works))
        except EngineLost as error:
            self._lose_caches(str(error))
            outcomes, failures = {}, dict.fromkeys(works, Failure("peer", str(error)))
        seconds = trio.current_time() - started
        if failures:
            self._contain(failures)
        elif not edited and not any(outcome.catching_up for outcome in outcomes.values()):
            self._schedule.measure(batch, seconds)
        for leg, work in batch.items():
            leg.note(LegEvent.RETURN)
            if leg.slot not in failures:
                self._schedule.expect_back(leg, seconds)
                leg.finish(work, outcomes[leg.slot], sharers=len(self._schedule.legs))
            self._catch_up(leg)

    async def _run_backward(self, leg: BackwardLeg) -> None:
        result = None
        if not leg.halted:
            if not leg.budget:  # only the one that runs gets more than it must have
                ample = self._engine.ample_backward_bytes(leg.opening.blocks, leg.opening.reserve)
                leg.budget = self.ledger.enlarge(leg.slot, ample)
            leg.note(LegEvent.START)
            result = await self._watched(partial(leg.advance, self._engine))
            leg.note(LegEvent.RETURN)
        if result is not None or leg.halted:
            self._backward.popleft()
            leg.conclude(result or "it was halted", self._nursery)
            self.ledger.shrink(leg.slot)
        self._catch_up(leg)

    async def _watched(self, function: Callable[[], Result]) -> Result:
        self._turn_seconds = 0
        try:
            return await self._compute(function)
        finally:
            self._turn_seconds = None
            self._withdraw_or_return()

    def _catch_up(self, leg: Leg) -> None:
        deferred, leg.deferred = leg.deferred, []
        for message in deferred:
            self._handle(leg.control, message)

    def _contain(self, failures: dict[Slot, Failure]) -> None:
        for slot in failures:
            self.ledger.spoil(slot)
        for leg in self._schedule.legs.values():
            if leg.slot in failures:
                leg.fail_in_engine(*failures[leg.slot])

    def _lose_caches(self, reason: str) -> None:
        self.ledger.spoil_all()
        self._edits.clear()
        for leg in self._schedule.legs.values():
            leg.fail("peer", reason)
        self._report()

    @property
    def _outage(self) -> str | None:
        if (self._turn_seconds or 0) > limits.ENGINE_STALL_SECONDS:
            return f"its engine has not advanced for {self._turn_seconds} s"
        return self._engine.outage

    def _withdraw_or_return(self) -> None:
        outage, withdrawn = self._outage, self._withdrawn
        self._withdrawn = outage is not None
        if outage:
            self._dht.close()  # which withdraws the span from the peer's record
            self._following.end_all(outage)
            for leg in self._schedule.legs.values():
                leg.fail("peer", outage)
        elif withdrawn:
            self._dht = self._world.link_to_dht(self._mailbox)
            self._report()

    async def _watch_engine(self) -> None:
        """Others hear only our heartbeats, so it is for us to notice that the engine hangs."""
        reported = None
        while True:
            await trio.sleep(_WATCH_SECONDS)
            self.ledger.age(_WATCH_SECONDS)
            if self._turn_seconds is not None:
                self._turn_seconds += _WATCH_SECONDS
            self._withdraw_or_return()
            if reported != self._schedule.pace.decoding:
                reported = self._schedule.pace.decoding
                self._report()
