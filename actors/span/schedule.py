"""Which of a span's waiting steps run in its next turn."""

from collections import Counter
from collections.abc import Callable

import trio

from peerd.actors.span.leg import Leg
from peerd.protocol.engine import Work
from peerd.protocol.routes.reading_pace import ReadingPace
from peerd.protocol.span.batching import Pace, share_turn, steps_per_turn
from peerd.protocol.wire.flow import Lane, lane_of

_RINGS_TO_WAIT = 2
_GATHERING_SHARE = 0.15  # of one token's turn


class Schedule:
    def __init__(
        self, span_blocks: int, model_blocks: int, row_bytes: int, wake: Callable[[], object]
    ) -> None:
        """`wake` is called when a link that held a step back has room."""
        self.legs: dict[str, Leg] = {}  # the open ones, by id; the longest waiter for a turn comes first
        self.pace = Pace()
        self.reading = ReadingPace(row_bytes // 4)
        self._span_blocks = span_blocks
        self._model_blocks = model_blocks
        self._row_bytes = row_bytes
        self._wake = wake
        self._held_since: dict[Leg, float] = {}  # those whose link was full at the last choice
        self._gathered_by: float | None = None  # for the next choice

    def stragglers_due(self) -> float:
        """Two batches on one device would read the weights twice and fight for it, so they are merged."""
        steps = [leg.steps[0] for leg in self.legs.values() if leg.steps]
        if not steps or not all(step.samples for step in steps):
            return 0
        return max([self._batch_due(len(steps)), *(leg.due for leg in self.legs.values() if not leg.steps)])

    def _batch_due(self, waiting: int) -> float:
        """A batch arrives step by step. Begun at its first, it would break up and read the weights twice."""
        machines = [leg.opening.machines for leg in self.legs.values()]
        if min(machines) == 1 or waiting >= steps_per_turn(machines):
            return 0
        if self._gathered_by is None:
            turn = (self.pace.decoding or 0) * min(leg.opening.blocks.count for leg in self.legs.values())
            self._gathered_by = trio.current_time() + _GATHERING_SHARE * turn
        return self._gathered_by

    def choose(self) -> dict[Leg, Work]:
        self._gathered_by = None
        waiting = self._within_room(self._waiting())
        if not waiting:
            return {}
        budget = self.pace.prompt_tokens(self._span_blocks, shared=len(self.legs) > 1)
        most = steps_per_turn(leg.opening.machines for leg in self.legs.values())
        batch = {}
        for index, share in share_turn([need for _, need in waiting], budget, most).items():
            leg, need = waiting[index]
            batch[leg] = leg.begin(need, share)
            self.legs[leg.opening.leg] = self.legs.pop(leg.opening.leg)
        return batch

    def _waiting(self) -> list[tuple[Leg, int]]:
        for leg, since in self._held_since.items():
            leg.note_full_link(trio.current_time() - since)
        return [(leg, need) for leg in self.legs.values() if (need := leg.need()) is not None]

    def _within_room(self, waiting: list[tuple[Leg, int]]) -> list[tuple[Leg, int]]:
        """Those whose activations the links would take now. A replay from the cache is held back too."""
        promised: Counter[tuple[str, Lane]] = Counter()
        chosen, self._held_since = [], {}
        for leg, need in waiting:
            lane, size = lane_of(leg.steps[0]), leg.outputs * self._row_bytes
            room = leg.outlet.room(lane)
            if not size or room > promised[leg.outlet.remote, lane]:
                promised[leg.outlet.remote, lane] += size
                chosen.append((leg, need))
            elif room <= 0:
                leg.outlet.on_room(lane, self._wake)
                self._held_since[leg] = trio.current_time()
        return chosen

    def measure(self, batch: dict[Leg, Work], seconds: float) -> None:
        if any(work.scored for work in batch.values()):  # that time is the head's, not the blocks'
            return
        counts = [(len(work.tokens) - work.position, leg.opening.blocks.count) for leg, work in batch.items()]
        self.pace.record(sum(n for n, _ in counts), sum(n * blocks for n, blocks in counts), seconds)
        ran = [(range(w.position, len(w.tokens)), leg.opening.blocks.count) for leg, w in batch.items()]
        self.reading.record(ran, sum(work.samples for work in batch.values()), seconds)

    def expect_back(self, leg: Leg, seconds: float) -> None:
        """After a turn of `seconds`, and before the leg's step is finished."""
        if not leg.awaits_token:
            return
        leg.answered_at = now = trio.current_time()
        if leg.opening.next is not None:
            leg.due = now + _RINGS_TO_WAIT * seconds * self._model_blocks / leg.opening.blocks.count
        elif leg.absence < seconds:  # for longer, the device would only stand idle
            leg.due = now + seconds
