"""Compiles the grammars of a span's last legs beside its turns, so that only those legs wait."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from peerd.actors.span.leg import Leg
from peerd.actors.span.turn import Failure
from peerd.actors.world import Compilers
from peerd.protocol.engine import Engine
from peerd.protocol.span.leg_state import LegEvent


@dataclass
class _Compilation:
    legs: list[Leg] = field(default_factory=list)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Grammars:
    def __init__(self, engine: Engine, compilers: Compilers, wake: Callable[[], object]) -> None:
        """`wake` is called when legs can go on."""
        self._engine = engine
        self._compilers = compilers
        self._wake = wake
        self._under_way: dict[str, _Compilation] = {}

    def compile_for(self, leg: Leg, nursery: trio.Nursery) -> None:
        """Legs with the same grammar share the work."""
        if leg.opening.next is not None or (grammar := leg.opening.sampling.grammar) is None:
            return
        leg.note(LegEvent.COMPILE)
        if grammar not in self._under_way:
            self._under_way[grammar] = _Compilation()
            nursery.start_soon(self._compile, grammar, self._under_way[grammar])
        self._under_way[grammar].legs.append(leg)

    def forget(self, leg: Leg) -> None:
        """The work stops with its last leg."""
        grammar = leg.opening.sampling.grammar
        if grammar in self._under_way and leg in (legs := self._under_way[grammar].legs):
            legs.remove(leg)
            if not legs:
                self._under_way.pop(grammar).scope.cancel()

    async def _compile(self, grammar: str, compilation: _Compilation) -> None:
        prepare = partial(self._engine.prepare, grammar, trio.from_thread.check_cancelled)
        compiled = failure = None
        with compilation.scope:
            try:
                compiled = await self._compilers(len(grammar))(prepare)
            except Exception as error:
                failure = Failure.of(error)
        if compilation.scope.cancel_called:
            return
        for leg in self._under_way.pop(grammar).legs:
            if failure:
                leg.fail_in_engine(*failure)
            elif not leg.halted:
                leg.note(LegEvent.RETURN)
                leg.compiled = compiled
        self._wake()
