"""A leg that turns its blocks' output gradients into input gradients, and keeps nothing."""

from collections.abc import Generator
from dataclasses import dataclass, field

import trio

from peerd.actors.span.leg import Leg
from peerd.actors.span.turn import describe_failure
from peerd.protocol.engine import Engine
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import Tensor
from peerd.protocol.requests.hidden_states import Rows, check_tensor, joined, rows_of, steps_between
from peerd.protocol.span.leg_state import LegEvent
from peerd.protocol.wire.links import send_paced
from peerd.protocol.wire.messages import Step


@dataclass(eq=False)
class BackwardLeg(Leg):
    width: int = 0
    budget: int = 0  # the bytes reserved for it, once it runs
    _received: tuple[list[Tensor], list[Tensor]] = field(default_factory=lambda: ([], []))
    _slices: Generator[None, None, Tensor] | None = None
    _sending: trio.CancelScope = field(default_factory=trio.CancelScope)

    def halt(self) -> None:
        super().halt()
        self._sending.cancel()
        if not self.running:
            self._received, self._slices = ([], []), None

    def queue(self, step: Step) -> None:
        self.fail("peer", "a backward leg takes no steps")

    def take(self, rows: Rows) -> bool:
        """Whether it now has all its rows."""
        parts, total = self._received[rows.gradient], sum(self.opening.backward)
        try:
            check_tensor("a tensor", rows.values, width=self.width)
            if rows.position != _count(parts) or rows.position + rows.values.shape[0] > total:
                raise InvalidRequest("its rows came out of order")
        except InvalidRequest as error:
            self.fail("peer", error.message)
        if not self.halted:
            parts.append(rows.values)
        return not self.halted and all(_count(each) == total for each in self._received)

    def advance(self, engine: Engine) -> Tensor | str | None:
        """One short slice, on the compute thread. Returns the result, why it failed, or None to go on."""
        try:
            if self._slices is None:
                hidden, gradient = map(joined, self._received)
                self._slices = engine.backward(
                    self.opening.blocks, self.opening.backward, hidden, gradient, self.budget
                )
            return next(self._slices)
        except StopIteration as end:
            result: Tensor = end.value
            return result
        except Exception as error:
            return describe_failure(error)

    def conclude(self, result: Tensor | str, nursery: trio.Nursery) -> None:
        if isinstance(result, str):
            self.fail_in_engine("request", result)
        elif not self.halted:
            nursery.start_soon(self._send, result)
        self.note(LegEvent.HALT)
        self._received, self._slices = ([], []), None

    async def _send(self, gradient: Tensor) -> None:
        with self._sending:
            for start, end in steps_between(0, gradient.shape[0]):
                rows = Rows(True, self.opening.blocks.start, start, rows_of(gradient, start, end))
                await send_paced(self.control, rows)


def _count(parts: list[Tensor]) -> int:
    return sum(part.shape[0] for part in parts)
