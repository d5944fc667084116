"""What a peer's owner can ask of it: to drain, pause, resume and stop."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.placing.claims import Claims
from peerd.actors.placing.keeper import Keeper
from peerd.actors.session.actor import SessionActor
from peerd.actors.steward import Steward
from peerd.daemon.library import Library
from peerd.protocol import limits
from peerd.protocol.errors import Cancelled, Internal, InvalidRequest, SetupError, Unreachable
from peerd.protocol.model import Blocks

Tell = Callable[[str], None]


class Services(NamedTuple):
    claims: Claims
    steward: Steward
    sessions: SessionActor
    library: Library


class Upkeep:
    def __init__(self, log: FilteringBoundLogger, drain: trio.Event, stop: Callable[[], None]) -> None:
        self.serving: Services | None = None
        self.finish_http: Callable[[float], Awaitable[bool]] | None = None  # takes a deadline
        self.stop = stop
        self._log = log
        self._drain = drain
        self._complete: bool | None = None
        self._drained = trio.Event()
        self._listeners: list[Tell] = []

    async def run(self, task_status: trio.TaskStatus["Upkeep"]) -> None:
        """A drain runs here, so that it goes on when whoever asked for it has left."""
        task_status.started(self)
        await self._drain.wait()
        # Each part of a handover keeps to the deadline, but a span also waits for its engine's last call.
        with trio.move_on_after(limits.DRAIN_SECONDS + limits.ENDING_GRACE_SECONDS):
            self._complete = self.serving is None or await self._hand_over(self.serving)
        if self._complete is None:
            self._complete = False
            self._log.warning("giving up the drain, which has not ended in time")
        self._drained.set()
        self.stop()

    def require_serving(self) -> Services:
        if self.serving is None:
            raise Unreachable("the peer is still loading; try again once it has printed `ready`")
        return self.serving

    async def drain(self, tell: Tell) -> bool:
        """False if some sessions were cut off."""
        self._listeners.append(tell)
        self._drain.set()
        try:
            await self._drained.wait()
        except trio.Cancelled:
            if self._complete is None:
                raise
        return bool(self._complete)

    async def pause(self, tell: Tell) -> bool:
        claims, keeper = self._holder()
        self._log.info("pausing")
        claims.state(paused=True)
        complete = await self._rest(claims, keeper, [tell])
        if not claims.intent.paused:
            raise Cancelled("the peer was resumed meanwhile")
        await claims.announce()
        self._log.info("paused", sessions="none left" if complete else "cut off")
        return complete

    async def resume(self, tell: Tell) -> Blocks:
        claims, keeper = self._holder()
        if claims.intent.paused:
            tell(f"Loading blocks {keeper.blocks}.")
        claims.state(paused=False)
        try:
            await keeper.resume()
        except SetupError as error:
            raise Internal(f"{error} The peer stays paused.") from None
        if claims.intent.paused or claims.intent.stopping:
            raise Cancelled("the peer was paused or drained meanwhile")
        await claims.announce()
        self._log.info("resumed", blocks=str(keeper.blocks))
        assert keeper.blocks is not None
        return keeper.blocks

    def _holder(self) -> tuple[Claims, Keeper]:
        claims, steward, _, library = self.require_serving()
        if library.catalogue.state.moving:
            raise InvalidRequest("this peer is moving to another model; try again once it has")
        if (keeper := steward.keeper) is None:
            if problem := library.catalogue.state.problem:
                raise InvalidRequest(f"this peer holds nothing, as it could not follow the swarm: {problem}")
            raise InvalidRequest("this peer runs with `--blocks none`, so it has nothing to pause or resume")
        if self._drain.is_set():
            raise InvalidRequest("this peer is draining, and will then stop")
        return claims, keeper

    async def _hand_over(self, serving: Services) -> bool:
        claims, sessions, keeper = serving.claims, serving.sessions, serving.steward.keeper
        self._log.info("draining")
        deadline = trio.current_time() + limits.DRAIN_SECONDS
        claims.state(stopping=True)
        complete = keeper is None or await self._rest(claims, keeper, self._listeners)
        if self.finish_http is not None:  # an HTTP client cannot resume at another entry
            complete &= await self.finish_http(deadline)
        complete &= await sessions.drain(max(0, deadline - trio.current_time()))
        self._log.info("drained", sessions="none left" if complete else "cut off")
        return complete

    async def _rest(self, claims: Claims, keeper: Keeper, listeners: list[Tell]) -> bool:
        if alone := " and ".join(map(str, claims.held_alone())):
            warning = (
                f"No other peer holds blocks {alone}, so running sessions get up to "
                f"{limits.DRAIN_SECONDS:g} s to finish. The swarm then lacks them, unless a peer moves in."
            )
            for tell in (self._log.warning, *listeners):
                tell(warning)
        return await keeper.rest()
