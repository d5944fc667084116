"""The steward. It runs the keeper of this peer's model and, on a follower, that of each new default."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

import trio

from peerd.actors.placing.claims import Claims
from peerd.actors.placing.keeper import Keeper
from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import running
from peerd.protocol.membership.models import unfinished
from peerd.protocol.membership.records import PROBLEM_CHARACTERS, DefaultModel

_RETRY_SECONDS = 300.0

# A keeper for that model that has not been started, or None on a peer that is only an entry.
Keeping = Callable[[World], AbstractAsyncContextManager[Keeper | None]]


class Steward:
    def __init__(self, catalogue: Catalogue, claims: Claims, keeping: Keeping, *, returning: bool) -> None:
        self.keeper: Keeper | None = None  # also None between two models
        self._catalogue = catalogue
        self._claims = claims
        self._keeping = keeping
        self._returning = returning
        self._log = catalogue.models[catalogue.own].world.log

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Has started once its first blocks are served.

        A failure to load those ends it, unless it is back with a model that the swarm chose for it.
        """
        catalogue, started = self._catalogue, False
        if self._is_behind():
            self._turn()
        try:
            async with AsyncExitStack() as services:
                await self._start(services)
                task_status.started()
                started = True
                await self._serve()
        except SetupError as error:
            if started or not (self._returning and catalogue.state.follows and catalogue.newest.serial > 0):
                raise
            task_status.started()
            await self._wait_after(error, catalogue.state.default)
        while True:
            attempted = self._turn()
            try:
                async with AsyncExitStack() as services:
                    await self._start_unless_overtaken(services)
            except SetupError as error:
                await self._wait_after(error, attempted)

    async def _wait_after(self, error: SetupError, attempted: DefaultModel | None) -> None:
        """It stays an entry, until a model is chosen again or the cause may have passed."""
        catalogue, self.keeper = self._catalogue, None
        self._log.error("could not follow the swarm to its model", reason=str(error))
        self._claims.state(paused=False, offer=None, claim=None)
        catalogue.report(moving=False, problem=str(error)[:PROBLEM_CHARACTERS])
        error.__traceback__ = None  # which may hold weights
        with trio.move_on_after(_RETRY_SECONDS):
            await catalogue.until(lambda: catalogue.state.default != attempted)

    def _is_behind(self) -> bool:
        return self._catalogue.state.follows and self._catalogue.default != self._catalogue.own

    def _turn(self) -> DefaultModel | None:
        catalogue, self.keeper = self._catalogue, None
        model = catalogue.models[catalogue.default].world.model
        self._log.info("following the swarm to another model", model=model.manifest.name)
        self._claims.turn_to(model)
        catalogue.report(own=catalogue.default, moving=True, problem="")
        return catalogue.state.default

    async def _start(self, services: AsyncExitStack) -> None:
        catalogue = self._catalogue
        self.keeper = await services.enter_async_context(self._keeping(catalogue.models[catalogue.own].world))
        if self.keeper is not None:
            if catalogue.state.follows:
                catalogue.report(memory=tuple(device.memory for device in self.keeper.offer.devices))
            await services.enter_async_context(running(self.keeper.run))
        catalogue.report(moving=self._is_behind())

    async def _start_unless_overtaken(self, services: AsyncExitStack) -> None:
        """A download of an hour is not seen through for a model that is no longer wanted."""
        scope, started = trio.CancelScope(), False

        async def watch(task_status: trio.TaskStatus[None]) -> None:
            task_status.started()
            await self._catalogue.until(self._is_behind)
            if not started:
                scope.cancel()

        await services.enter_async_context(running(watch))
        services.enter_context(scope)
        await self._start(services)
        started = True
        await self._serve()

    async def _serve(self) -> None:
        """Returns with no session left on its blocks, once the requests that ran at the choice have ended."""
        catalogue, claims = self._catalogue, self._claims

        def may_leave() -> bool:
            return self._is_behind() and not (claims.intent.paused or claims.intent.stopping)

        while True:
            await catalogue.until(lambda: may_leave() or catalogue.state.moving)
            if not may_leave():
                catalogue.report(moving=False)
                continue
            catalogue.report(moving=True)
            with trio.move_on_after(limits.FINISH_SECONDS if self.keeper else 0):
                await catalogue.until(
                    lambda: not (may_leave() and unfinished(catalogue.live, catalogue.newest))
                )
            if may_leave():
                keeper, self.keeper = self.keeper, None
                if keeper is not None:
                    await keeper.rest()
                return
