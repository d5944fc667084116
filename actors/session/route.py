"""A session's legs as its entry sees them: opening them, feeding them and closing them in order."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.session.entry import Entry
from peerd.actors.session.step_window import StepWindow
from peerd.protocol import limits
from peerd.protocol.errors import ClosedLeg
from peerd.protocol.model import Sampling
from peerd.protocol.requests.events import RouteLeg
from peerd.protocol.routes.routing import (
    Holder,
    Hop,
    holders_of,
    machines_of,
    missing_blocks,
    overlap,
    upstream_precision,
)
from peerd.protocol.wire.flow import Lane, is_short
from peerd.protocol.wire.links import Link, Mailbox, Reply, send_paced
from peerd.protocol.wire.messages import (
    CloseLeg,
    Fault,
    Halt,
    LegClosed,
    LegFailed,
    LegOpened,
    LinkLost,
    Message,
    NextLeg,
    OpenLeg,
    Step,
    StepDone,
    Vacate,
    WireMessage,
)

# The part of an ending's grace that slow legs cannot use up, so that those before them still get to answer.
_SAVED_SECONDS = 1.0


class RouteFailed(Exception):
    """This route cannot go on, but another may."""

    def __init__(self, peer: str, reason: str, fault: Fault = "peer") -> None:
        super().__init__(f"{peer}: {reason}")
        self.peer = peer
        self.reason = reason
        self.fault = fault

    def told_by(self, entry: Entry) -> str:
        return f"{entry.label(self.peer)}: {self.reason}"


class TurnedAway(RouteFailed):
    def __init__(self, holder: Holder, reason: str) -> None:
        super().__init__(holder.peer, reason, "draining")
        self.holder = holder


class Vacated(Exception):
    """A leg's span is draining, and there is another way. Nothing has failed."""


class _Hold(Enum):
    """What the entry still has of a leg."""

    LEG = auto()
    RESERVATION = auto()  # it was closed, but asked to keep that
    NOTHING = auto()  # it is lost, and never comes back


@dataclass(eq=False)
class _Leg:
    hop: Hop
    link: Link
    id: str
    known: int | None = None  # its answer to the opening
    hold: _Hold = _Hold.LEG
    unanswered: int = 0  # requests to close

    @property
    def lost(self) -> bool:
        return self.hold is _Hold.NOTHING


class CurrentRoute:
    """Holds one route at a time. Between two, it holds the reservations that were kept."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._mailbox = Mailbox()
        self._legs: list[_Leg] = []
        self._aside: list[_Leg] = []  # reservations to return to, if the route that is opening does not
        self._counted: set[str] = set()
        self.window = StepWindow()
        self.has_opened = False
        self.link_wait: float | None = None  # how long the next route waits for a place on a full link
        self.can_leave: Callable[[Vacate], bool] = lambda _: False  # asked when a span wants its leg gone
        self.vocabulary = range(entry.world.model.vocabulary)
        self.forecaster = entry.forecaster

    @property
    def hops(self) -> list[Hop]:
        """Those that may hold a reservation."""
        return [leg.hop for leg in [*self._aside, *self._legs] if not leg.lost]

    @property
    def known(self) -> int:
        """The lowest position that any leg lacked when it opened."""
        return min(leg.known or 0 for leg in self._legs)

    @property
    def sharers(self) -> int:
        """How many of this entry's sessions run on the busiest of these peers."""
        return max(self._entry.legs_on[leg.hop.holder.peer] for leg in self._legs)

    def describe(self) -> list[RouteLeg]:
        return [
            RouteLeg(holder.peer, blocks.start, blocks.end, holder.span.quantization, leg.known or 0, name)
            for leg in self._legs
            for holder, blocks in [leg.hop]
            for name in [self._entry.names.get(holder.peer)]
        ]

    async def catch_up(self) -> None:
        """Learns which of the kept reservations were lost while nobody was looking."""
        while len(self._mailbox):
            self._note_while_closed(*await self._mailbox.receive())

    async def rest(self) -> None:
        """Between calls, gives up reservations on draining spans whose blocks others hold."""
        while self._legs:
            link, message = await self._mailbox.receive()
            self._note_while_closed(link, message)
            if isinstance(message, Vacate) and (leg := self._leg_on(link)):
                spans = [holder.span.blocks for holder in self._entry.staying(holders_of(self._entry.usable))]
                gaps = missing_blocks(spans, self._entry.world.model.blocks)
                if not any(overlap(gap, leg.hop.blocks) for gap in gaps):
                    self._replace([other for other in self._legs if other is not leg])

    async def open(
        self,
        plan: Sequence[Hop],
        session: str,
        tokens: list[int],
        room: int,
        sampling: Sampling,
        amend: Callable[[OpenLeg], OpenLeg] = lambda opening: opening,
    ) -> None:
        """Opens all legs at once. Kept reservations outside the plan last until all have opened."""
        world = self._entry.world
        links = {leg.hop: leg.link for leg in self._legs if not leg.lost}
        legs = []
        for hop in plan:
            link = links.get(hop) or world.network.open(
                hop.holder.contact, hop.holder.span.service, self._mailbox
            )
            legs.append(_Leg(hop, link, f"{world.random.getrandbits(64):016x}"))
        self._aside = [leg for leg in self._legs if not leg.lost and leg.hop not in plan]
        self._legs = [leg for leg in self._legs if leg not in self._aside]
        self._replace(legs)
        nexts = [self._next_of(leg) for leg in legs]
        relayed = tuple(
            hop.holder.peer for hop, to in zip(plan[1:], nexts, strict=False) if to and not to.contact
        )
        for index, leg in enumerate(legs):
            opening = OpenLeg(
                leg=leg.id,
                session=session,
                model=world.model.manifest.digest,
                blocks=leg.hop.blocks,
                tokens=tokens,
                reserve=room,
                upstream=upstream_precision(plan[:index]),
                sampling=sampling,
                next=nexts[index],
                machines=machines_of(plan),
                link_wait=self.link_wait,
            )
            leg.link.send(amend(opening))
        while any(leg.known is None for leg in legs):
            leg, message = await self._receive()
            if isinstance(message, Vacate):
                continue
            if not isinstance(message, LegOpened) or message.known > len(tokens):
                raise self._blame(leg, f"it answered an opening with a wrong {type(message).__name__}")
            leg.known = message.known
            if message.load:
                self._entry.forecaster.hear(leg.hop.holder, message.load, trio.current_time())
        self.has_opened = True
        shares = relayed and not is_short(len(tokens) - self.known)
        self.window = StepWindow(self._entry.relay_window(relayed) if shares else None)
        while self._aside:
            self._aside.pop().link.close()

    async def make_way(self, end: int) -> bool:
        """Gives the step that ends there a place in the window. False until an earlier one has left it."""
        seconds, self.link_wait = self.link_wait, None
        if seconds is None:
            return await self.window.enter(end)
        async with trio.open_nursery() as waiting:
            waiting.start_soon(self._cancel_if_links_lag, seconds, waiting.cancel_scope)
            await self.window.enter(end)
            waiting.cancel_scope.cancel()
        if not self.window.ends:
            raise RouteFailed(
                self._entry.world.network.peer, "it is relaying other requests' prompts", "busy"
            )
        return True

    async def _cancel_if_links_lag(self, seconds: float, waiting: trio.CancelScope) -> None:
        """A shared window is also full while the peers compute, which is no reason to turn anyone away."""
        while seconds > 0:
            await trio.sleep(limits.TICK_SECONDS)
            if any(leg.link.room(Lane.PROMPTS) < limits.BACKLOG_BYTES for leg in self._legs):
                seconds -= limits.TICK_SECONDS
        waiting.cancel()

    def feed(
        self, position: int, ids: list[int], samples: int, *, ahead: bool = False, timed: bool = False
    ) -> None:
        first, *later = self._legs
        known = tuple(leg.known or 0 for leg in later)
        first.link.send(
            Step(first.id, position, ids, known, samples, ahead=ahead, stays=() if timed else None)
        )

    async def acknowledged(self, end: int, samples: int) -> StepDone:
        """Waits for the oldest step to leave the last leg, and returns what was sampled there."""
        leg, message = await self._receive_or_leave()
        match message:
            case StepDone(sampled=sampled) if leg is self._legs[-1] and message.end == end:
                if len(sampled) == samples and all(token in self.vocabulary for token in sampled):
                    return message
        raise self._blame(leg, f"it answered a step with a wrong {type(message).__name__}")

    def leg_id(self, index: int) -> str:
        return self._legs[index].id

    async def send(self, index: int, message: WireMessage) -> None:
        await send_paced(self._legs[index].link, message)

    async def answer(self, expected: type[Reply]) -> tuple[int, Reply]:
        """The next answer of any leg, with that leg's index."""
        leg, message = await self._receive_or_leave()
        if not isinstance(message, expected):
            raise self._blame(leg, f"it answered with a wrong {type(message).__name__}")
        return self._legs.index(leg), message

    def blame(self, index: int, reason: str) -> RouteFailed:
        return self._blame(self._legs[index], reason)

    def cut(self, block: int) -> RouteFailed:
        """Abandons the leg that runs `block` as if its peer were lost, which nobody else is to believe."""
        leg = next(leg for leg in self._legs if block < leg.hop.blocks.end)
        leg.hold = _Hold.NOTHING
        leg.link.close()
        return RouteFailed(leg.hop.holder.peer, "the caller asked for this leg to be cut")

    async def close(self, log: FilteringBoundLogger, keep: Container[Hop] = ()) -> list[ClosedLeg]:
        """Halts all legs, then closes them from last to first, within one grace.

        It may be cancelled and called again. The legs in `keep` hold on to their reservations.
        """
        self._legs, self._aside = [*self._aside, *self._legs], []
        for leg in self._legs:
            if leg.hold is not _Hold.RESERVATION:
                leg.link.discard()
                leg.link.send(Halt())
        self.window.empty()
        closed = []
        grace = trio.current_time() + limits.ENDING_GRACE_SECONDS
        for index, leg in reversed(list(enumerate(self._legs))):
            if not (leg.hold is _Hold.RESERVATION and leg.hop in keep):
                if not leg.lost:
                    leg.hold = _Hold.RESERVATION if leg.hop in keep else _Hold.LEG
                leg.unanswered += 1
                leg.link.send(CloseLeg(keep=leg.hop in keep))
            with trio.move_on_at(grace - _SAVED_SECONDS * index / len(self._legs)):
                while leg.unanswered and not leg.lost:
                    self._note_while_closed(*await self._mailbox.receive())
            if leg.unanswered:
                leg.hold = _Hold.NOTHING
            closed.append(ClosedLeg(leg.hop.holder.peer, confirmed=not leg.unanswered))
            log.debug("closed a leg", leg=leg.id, remote=leg.hop.holder.peer, confirmed=not leg.unanswered)
        self._replace([leg for leg in self._legs if leg.hold is _Hold.RESERVATION])
        return closed

    def _replace(self, legs: list[_Leg]) -> None:
        links = [leg.link for leg in legs]
        for leg in self._legs:
            if leg.link not in links:
                leg.link.close()
        for peer in self._counted:
            self._entry.forecaster.note_leaving(peer, trio.current_time())
        self._entry.legs_on.subtract(self._counted)
        self._counted = {leg.hop.holder.peer for leg in legs if leg.hold is _Hold.LEG}
        self._entry.legs_on.update(self._counted)
        self._legs = legs

    def _after(self, leg: _Leg) -> _Leg | None:
        return next(iter(self._legs[self._legs.index(leg) + 1 :]), None)

    def _next_of(self, leg: _Leg) -> NextLeg | None:
        if (after := self._after(leg)) is None:
            return None
        holder = after.hop.holder
        relayed = self._entry.relays(leg.hop.holder.peer, holder.peer)
        return NextLeg(after.id, holder.span.service, None if relayed else holder.contact)

    def _leg_on(self, link: Link) -> _Leg | None:
        return next((leg for leg in self._legs if leg.link is link), None)

    async def _receive_or_leave(self) -> tuple[_Leg, Message]:
        leg, message = await self._receive()
        while isinstance(message, Vacate):
            if self.can_leave(message):
                raise Vacated
            leg, message = await self._receive()
        return leg, message

    async def _receive(self) -> tuple[_Leg, Message]:
        """The next answer of a leg. On the way it relays steps and raises failures."""
        while True:
            link, message = await self._mailbox.receive()
            if (leg := self._leg_on(link)) is None:
                if isinstance(message, LinkLost):
                    self._aside = [other for other in self._aside if other.link is not link]
                continue
            peer = leg.hop.holder.peer
            match message:
                case Step() if (after := self._after(leg)) and message.leg == after.id:
                    after.link.send(message)
                case LinkLost(reason):
                    self._note_loss(leg, message)
                    raise RouteFailed(peer, reason)
                case LegFailed("request" | "schema" | "busy" as fault, reason):
                    raise RouteFailed(peer, reason, fault)
                case LegFailed("draining", reason):
                    self._entry.note_draining(leg.hop.holder)
                    raise TurnedAway(leg.hop.holder, reason)
                case Vacate():
                    self._entry.note_draining(leg.hop.holder)
                    return leg, message
                case LegFailed("link", reason) if after := self._after(leg):
                    self._entry.relay(peer, after.hop.holder.peer)
                    receiver = self._entry.label(after.hop.holder.peer)
                    raise RouteFailed(peer, f"it lost its link to {receiver}: {reason}")
                case LegFailed(_, reason):
                    raise self._blame(leg, reason)
                case _:
                    return leg, message

    def _note_while_closed(self, link: Link, message: Message) -> None:
        if (leg := self._leg_on(link)) is None:
            return
        if isinstance(message, LegClosed) and leg.unanswered:
            leg.unanswered -= 1
        elif isinstance(message, Vacate):
            self._entry.note_draining(leg.hop.holder)
        elif isinstance(message, LinkLost):
            self._note_loss(leg, message)

    def _note_loss(self, leg: _Leg, loss: LinkLost) -> None:
        leg.hold = _Hold.NOTHING
        if loss.peer_lost:
            self._entry.lose(leg.hop.holder.peer)
        else:
            self._entry.avoid(leg.hop.holder.peer)

    def _blame(self, leg: _Leg, reason: str) -> RouteFailed:
        self._entry.avoid(leg.hop.holder.peer)
        return RouteFailed(leg.hop.holder.peer, reason)
