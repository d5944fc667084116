"""A leg as its span sees it: a cached function of the session's tokens."""

import math
from collections import deque
from dataclasses import dataclass, field

import trio
from structlog.typing import FilteringBoundLogger

from peerd.protocol import limits
from peerd.protocol.engine import Compiled, Outcome, Work
from peerd.protocol.model import Scores
from peerd.protocol.span.joined_tokens import JoinedTokens
from peerd.protocol.span.ledger import Slot, common_prefix
from peerd.protocol.span.leg_state import LegEvent, LegState, next_state
from peerd.protocol.wire.links import Link
from peerd.protocol.wire.messages import Fault, LegFailed, Message, OpenLeg, Stay, Step, StepDone

_SCORES_PER_TURN = 32  # each takes a row of logits, as wide as the vocabulary


@dataclass(eq=False)
class Leg:
    control: Link
    onward: Link | None  # to the next leg, unless this is the last or the entry relays
    opening: OpenLeg
    slot: Slot
    log: FilteringBoundLogger
    steps: deque[Step] = field(default_factory=deque)
    state: LegState = LegState.OPEN
    compiled: Compiled = None  # its grammar
    due: float = 0  # until when its next step is worth waiting for
    answered_at: float | None = None  # when it last finished a step that leads straight to another
    absence: float = 0  # seconds from then until the next came, the last time
    deferred: list[Message] = field(default_factory=list)  # what must wait for its engine call
    has_sent: bool = False  # any activations
    link_waited: float = 0  # seconds for which a full link has held it back
    prompt_scores: list[Scores] = field(default_factory=list)  # of its first step, so far
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=limits.WINDOW_STEPS))  # of its steps
    begun: Step | None = None  # that of its latest turn
    turn_began: float = 0
    working: float = 0  # seconds, on that step
    sequel: tuple[int, int] | None = None  # the position and token that a last leg knows to come next

    @property
    def halted(self) -> bool:
        return self.state in (LegState.HALTING, LegState.HALTED, LegState.CLOSED)

    @property
    def running(self) -> bool:
        return self.state in (LegState.RUNNING, LegState.HALTING)

    def note(self, event: LegEvent) -> None:
        self.state = next_state(self.state, event)

    @property
    def outlet(self) -> Link:
        return self.onward or self.control

    @property
    def outputs(self) -> int:
        """How many positions of its first step the next leg lacks."""
        step = self.steps[0]
        return max(0, step.position + len(step.ids) - max(step.position, step.known[0])) if step.known else 0

    @property
    def _unscored(self) -> range:
        step, scoring = self.steps[0], self.opening.scoring
        if scoring is None or step.known:
            return range(0)
        return scoring.within(step.position, step.position + len(step.ids))[len(self.prompt_scores) :]

    def halt(self) -> None:
        self.note(LegEvent.HALT)
        self.due = 0
        self.steps.clear()
        self.begun = None
        self.outlet.discard()

    def note_full_link(self, seconds: float) -> None:
        """A request that has not begun is turned away, so that those that have keep moving."""
        self.link_waited += seconds
        if not self.has_sent and self.link_waited > (self.opening.link_wait or math.inf):
            self.fail("busy", "its link to the next peer is full of other requests' prompts")

    def fail(self, fault: Fault, reason: str) -> None:
        if not self.halted:
            self.halt()
            self.log.warning("leg failed", fault=fault, reason=reason)
            self.control.send(LegFailed(fault, reason))

    def fail_in_engine(self, fault: Fault, reason: str) -> None:
        self.fail(fault, f"blocks {self.opening.blocks} failed on it: {reason}")

    def queue(self, step: Step) -> None:
        if self.halted:
            return
        if self.steps and self.steps[-1].ahead and not step.ahead:  # the entry has seen a wrong guess
            self.steps.clear()
        if len(self.steps) >= limits.WINDOW_STEPS:
            self.fail("peer", f"more than {limits.WINDOW_STEPS} steps are waiting")
        elif step.position + len(step.ids) > self.opening.reserve:
            self.fail("peer", f"a step runs past the {self.opening.reserve} tokens reserved")
        elif step.samples > len(step.ids) or bool(step.known) != (self.opening.next is not None):
            self.fail("peer", "a step does not fit this leg's place in the route")
        else:
            self.steps.append(step)
            self.arrivals.append(trio.current_time())
            if self.answered_at is not None:
                self.absence, self.answered_at = self.arrivals[-1] - self.answered_at, None

    @property
    def awaits_token(self) -> bool:
        """Whether the step that it is running leads straight to another, with no other device at work."""
        heads_one_device = self.opening.machines == 1 and self.opening.blocks.start == 0
        return heads_one_device and len(self.steps) == 1 and self.steps[0].samples > 0

    def need(self) -> int | None:
        """How many tokens of its first step the leg lacks. None if it has no step that it can run."""
        if self.state is not LegState.OPEN:
            return None
        while self.steps and self._refutes(self.steps[0]):
            self.steps.popleft()
        if not self.steps:
            return None
        step, held = self.steps[0], self.slot.ids
        if step.position > len(held):
            self.fail("peer", f"a step starts at {step.position}, but the leg holds {len(held)} tokens")
            return None
        end = step.position + len(step.ids)
        need = len(step.ids) - common_prefix(held[step.position : end], step.ids)
        if need and self.opening.blocks.start and (step.hidden is None or step.hidden_position > end - need):
            self.fail("peer", f"a step lacks the activations from position {end - need}")
            return None
        return need

    def _refutes(self, step: Step) -> bool:
        """So nothing is sampled after a wrong guess of an earlier step, which may break the grammar."""
        return step.ahead and self.opening.next is None and (step.position, step.ids[0]) != self.sequel

    def begin(self, need: int, share: int) -> Work:
        """Takes `share` of the `need` tokens. A step yields its results with its last share."""
        step = self.steps[0]
        end = step.position + len(step.ids)
        position = end - need
        tokens = JoinedTokens(self.slot.ids, step.position, step.ids[: len(step.ids) - need + share])
        if share:
            del self.slot.ids[position:]
        outputs, samples, scored = 0, 0, range(0)
        if share == need and step.known:
            outputs = self.outputs
        elif share == need:
            scored = self._unscored[:_SCORES_PER_TURN]
            samples = step.samples if scored == self._unscored else 0
        self.note(LegEvent.START)
        if step is not self.begun:
            self.begun, self.working = step, 0
        self.turn_began = trio.current_time()
        return Work(
            self.slot.cache,
            tokens,
            position,
            step.hidden,
            step.hidden_position,
            outputs,
            samples,
            self.opening.sampling,
            self.opening.reserve,
            self.compiled,
            may_wait=True,
            scored=scored,
            rivals=self.opening.scoring.rivals if self.opening.scoring else 0,
        )

    def finish(self, work: Work, outcome: Outcome, sharers: int) -> None:
        now = trio.current_time()
        self.working += now - self.turn_began
        if outcome.catching_up:
            return
        self.slot.ids += work.tokens[work.position :]
        if not self.steps or (step := self.steps[0]) is not self.begun:  # it was halted, or corrected
            return
        if (end := len(work.tokens)) < step.position + len(step.ids):
            return
        self.prompt_scores += outcome.prompt_scores
        if self._unscored:
            return
        if (stays := step.stays) is not None:
            stays += (Stay(now - self.arrivals[-len(self.steps)], self.working, sharers),)
        self.steps.popleft()
        self.begun = None
        if self.opening.next is None:
            sampled = list(outcome.sampled)
            self.sequel = (end, sampled[-1]) if sampled and sampled[:-1] == step.ids[1:] else None
            self.control.send(StepDone(end, sampled, list(outcome.scores), self.prompt_scores, stays or ()))
            self.prompt_scores = []
            return
        onward = Step(
            leg=self.opening.next.leg,
            position=step.position,
            ids=step.ids,
            known=step.known[1:],
            samples=step.samples,
            hidden=outcome.hidden,
            hidden_position=end - work.outputs,
            ahead=step.ahead,
            stays=stays,
        )
        self.has_sent = self.has_sent or work.outputs > 0
        self.outlet.send(onward)
