"""The keeper. It owns a peer's spans: it chooses their blocks, loads them, and hands them over in order."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import trio

from peerd.actors.placing.claims import Claims
from peerd.actors.span.actor import SpanActor
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import running
from peerd.protocol.membership.records import Offer
from peerd.protocol.model import Blocks
from peerd.protocol.placing.placement import refusal

_GAP_DRAIN_SECONDS = 2.0
_AFTER_FAILED_LOAD_SECONDS = 600.0


class Host(Protocol):
    """The machine under a keeper."""

    @property
    def offer(self) -> Offer: ...

    async def load(self, blocks: Blocks, progress: OnProgress) -> list[SpanActor]:
        """Raises `SetupError`. `progress` may be called from any thread."""

    async def reclaim(self) -> None:
        """Gives the memory of the spans that were dropped back to the system."""


class Keeper:
    def __init__(self, world: World, claims: Claims, host: Host, blocks: Blocks | None) -> None:
        """Without `blocks`, it chooses them."""
        self.blocks = blocks  # held, or to be held after a pause
        self._world = world
        self._claims = claims
        self._host = host
        self._wanted = True  # whether the owner lets it hold anything
        self._working = False  # loading, serving or handing over
        self._serving = False
        self._handed_over = True
        self._failure: SetupError | None = None
        self._work = trio.CancelScope()
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def offer(self) -> Offer:
        return self._host.offer

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Has started once its first blocks are served. A failure to load those ends it."""
        self._claims.state(offer=self._host.offer)
        if self.blocks is None:
            if (move := await self._claims.first_move()) is None:
                raise refusal(self._host.offer)
            self.blocks = move.blocks
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep)
            await self._until_served()
            task_status.started()

    async def rest(self) -> bool:
        """Hands the sessions over and frees the memory. False if some had to be cut off."""
        self._want(False)
        while self._working and not self._wanted:
            await self._changed.park()
        return self._handed_over

    async def resume(self) -> None:
        """Returns once the same blocks are served again, or after another `rest`. Raises `SetupError`."""
        self._failure = None
        self._want(True)
        await self._until_served()

    def _want(self, wanted: bool) -> None:
        if wanted != self._wanted:
            self._wanted, self._serving = wanted, False
            self._work.cancel()
            self._changed.unpark_all()

    async def _until_served(self) -> None:
        while self._wanted and not self._serving:
            await self._changed.park()
        if self._failure is not None:
            raise self._failure

    async def _keep(self) -> None:
        wanted = self.blocks
        while True:
            while not self._wanted:
                await self._changed.park()
            assert self.blocks is not None
            self._working, self._handed_over = True, True
            try:
                wanted = await self._hold(wanted or self.blocks)
            except SetupError as error:
                self._recover(error, wanted or self.blocks)
                wanted = None
            await self._host.reclaim()
            if not self._wanted:
                wanted = None
                self._claims.state(claim=None)
            self._working = False
            self._changed.unpark_all()

    def _recover(self, error: SetupError, blocks: Blocks) -> None:
        """After a failed move it returns to its last blocks. If those fail, it stays paused."""
        if blocks == self.blocks:
            self._wanted, self._failure = False, type(error)(str(error))  # whose traceback holds no weights
            self._claims.state(paused=True)
        else:
            self._claims.hold_still(_AFTER_FAILED_LOAD_SECONDS)
        if not self._changed:  # else someone waits, and will report it
            self._world.log.error("could not load", blocks=str(blocks), reason=str(error))

    @contextlib.contextmanager
    def _while_wanted(self, wanted: bool = True) -> Iterator[None]:
        with trio.CancelScope(deadline=math.inf if self._wanted == wanted else -math.inf) as self._work:
            yield

    async def _hold(self, blocks: Blocks) -> Blocks | None:
        """Loads and serves `blocks`, and returns those to move to. Nothing outlives it that holds weights."""
        spans: list[SpanActor] = []
        with self._while_wanted():
            async with self._claims.loading(blocks) as progress:
                spans = await self._host.load(blocks, progress)
        if not spans:
            return None
        async with contextlib.AsyncExitStack() as services:
            for span in spans:
                await services.enter_async_context(running(span.run))
            self.blocks = blocks
            self._claims.state(claim=None, offer=self._host.offer)
            while True:
                with self._while_wanted():
                    return await self._serve(spans)
                self._claims.state(claim=None)
                with self._while_wanted(False):
                    self._handed_over = await _drain(spans, limits.DRAIN_SECONDS)
                    return None

    async def _serve(self, spans: Sequence[SpanActor]) -> Blocks:
        """Returns other blocks to hold, once no session is left on these."""
        log = self._world.log
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            for span in spans:
                span.reopen()
            try:
                self._serving = True
                self._changed.unpark_all()
                move = await self._claims.next_move()
            finally:
                self._serving = False
            log.info("moving", blocks=str(self.blocks), to=str(move.blocks), reason=move.reason)
            if move.reason == "gap":  # nobody could take the reservations of idle sessions over
                drained = await _drain(spans, _GAP_DRAIN_SECONDS) or not await self._claims.has_legs()
            else:
                drained = await _drain(spans, limits.DRAIN_SECONDS)
            if drained and await self._claims.may_unload(move):
                return move.blocks
            log.info("staying", blocks=str(self.blocks), reason="they are still needed")
            self._claims.state(claim=None)


async def _drain(spans: Sequence[SpanActor], seconds: float) -> bool:
    results = []

    async def drain(span: SpanActor) -> None:
        results.append(await span.drain(seconds))

    async with trio.open_nursery() as nursery:
        for span in spans:
            nursery.start_soon(drain, span)
    return all(results)
