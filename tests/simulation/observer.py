"""Watches a simulated swarm from inside, and notes each broken invariant as it happens."""

import math
import traceback

import trio

from peerd.actors.span.actor import SpanActor
from peerd.protocol.span.leg_state import LegState
from peerd.protocol.wire.flow import Lane
from peerd.protocol.wire.messages import CloseLeg


class Observer:
    def __init__(self):
        self.violations = []
        self.events = []  # of (time, machine, event, fields)
        self.open_legs = {}  # their peers and sessions, by leg id
        self.least_room = math.inf  # of any link that a leg has sent on, in bytes
        self._settled = set()  # legs whose closing the entry has seen confirmed, or given up on

    def require(self, condition, what):
        if not condition:
            self.violations.append(f"at {trio.current_time():.3f} s: {what}")

    def find(self, event, **fields):
        return [entry for entry in self.events if entry[2] == event and fields.items() <= entry[3].items()]

    def note(self, machine, event, fields):
        self.events.append((trio.current_time(), machine, event, fields))
        self.require(event != "session crashed", f"{machine} crashed a session: {fields}")
        if event == "leg opened":
            self.open_legs[fields["leg"]] = (machine, fields["session"])
        elif event == "leg closed":
            self.open_legs.pop(fields["leg"], None)
        elif event == "closed a leg":
            self._settled.add(fields["leg"])
            self.require(
                not fields["confirmed"] or fields["leg"] not in self.open_legs, "a confirmed leg is open"
            )

    def closing(self, leg):
        queued = getattr(leg.onward and leg.onward._table.sender, "_queues", ())
        self.require(not queued or leg.onward.number not in queued, "a halted leg is still sending")
        self.require(leg.halted, "a leg was closed before it was halted")
        after = leg.opening.next
        self.require(
            leg.state is LegState.CLOSED
            or after is None
            or after.leg in self._settled
            or after.leg == "entry",
            "legs closed out of order",
        )


class RecordingLog:
    """Stands in for structlog, at a fraction of the cost."""

    def __init__(self, observer, machine, fields=None):
        self._observer, self._machine, self._fields = observer, machine, fields or {}

    def bind(self, **fields):
        return RecordingLog(self._observer, self._machine, self._fields | fields)

    def info(self, event, **fields):
        self._observer.note(self._machine, event, self._fields | fields)

    debug = warning = error = info

    def exception(self, event):
        self.info(event, traceback=traceback.format_exc())


class WatchedSpan(SpanActor):
    observer: Observer

    def _handle(self, link, message):
        if isinstance(message, CloseLeg) and link in self._legs:
            self.observer.closing(self._legs[link])
        super()._handle(link, message)
        self.observer.require(self.ledger.free_bytes >= 0, "a span promised more than its budget")

    async def _run(self, batch):
        self.observer.require(not any(leg.halted for leg in batch), "a halted leg ran")
        await super()._run(batch)
        rooms = [leg.outlet.room(lane) for leg in batch for lane in Lane]
        self.observer.least_room = min([self.observer.least_room, *rooms])

    async def _run_aside(self, slot, work):
        spare = next((each for each in self._following._spares.values() if each.slot is slot), None)
        idle = work.outputs or spare.order.successor or not self._schedule.legs
        self.observer.require(idle, "a spare computed beside an open leg")
        return await super()._run_aside(slot, work)

    def _close(self, leg, *, keep):
        self.observer.require(not leg.running, "a reservation was released under the engine")
        super()._close(leg, keep=keep)
