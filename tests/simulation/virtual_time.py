"""A cheap clock, replayable scheduling, and freezing a machine. All use of trio's private names is here."""

import contextvars
import gc
import math
from unittest import mock

import trio
from trio._core import _run

current_machine = contextvars.ContextVar("current_machine", default=None)


async def move_to(machine):
    """Makes this task one of the machine's, which freezes with it."""
    current_machine.set(machine)
    await trio.lowlevel.checkpoint()


def run_seeded(seed, main):
    allowed, _run._ALLOW_DETERMINISTIC_SCHEDULING = _run._ALLOW_DETERMINISTIC_SCHEDULING, True
    _run._r.seed(seed)
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # or the collector keeps walking every machine's tasks
    try:
        with mock.patch.object(trio, "sleep", _sleep):
            return trio.run(main, clock=JumpingClock())
    finally:
        gc.set_threshold(*thresholds)
        _run._ALLOW_DETERMINISTIC_SCHEDULING = allowed


class JumpingClock(trio.abc.Clock):
    """Like `MockClock` with autojump, which takes a second turn of trio's loop for each jump."""

    def start_clock(self):
        self._now = 0.0

    def current_time(self):
        return self._now

    def deadline_to_sleep_time(self, deadline):
        """Trio asks only when no task can run."""
        if deadline == math.inf:
            return math.inf
        self._now = max(self._now, deadline)
        return 0


class Alarm:
    """Wakes one task at a time that others may set.

    It stands in trio's table of deadlines as a cancel scope would, but costs no scope and no exception.
    """

    def __init__(self):
        self._registered_deadline = math.inf
        self._task = None
        self._deadlines = _run.GLOBAL_RUN_CONTEXT.runner.deadlines

    async def wait(self, until=math.inf):
        self._task = trio.lowlevel.current_task()
        self.ring_by(until)
        await trio.lowlevel.wait_task_rescheduled(self._abort)
        await trio.lowlevel.checkpoint_if_cancelled()

    def ring_by(self, deadline):
        """Does nothing if nobody waits."""
        if self._task and deadline < self._registered_deadline:
            self._unregister()
            self._registered_deadline = deadline
            self._deadlines.add(deadline, self)

    def _unregister(self):
        if self._registered_deadline != math.inf:
            self._deadlines.remove(self._registered_deadline, self)
            self._registered_deadline = math.inf

    def _abort(self, _):
        self._unregister()
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _cancel(self, _):
        """Called by trio when the time has come."""
        task = self._task
        self._abort(None)
        trio.lowlevel.reschedule(task)


async def _sleep(seconds):
    if not seconds >= 0:
        raise ValueError(f"cannot sleep for {seconds} s")
    await Alarm().wait(trio.current_time() + seconds)


class Freezer(trio.abc.Instrument):
    """Like SIGSTOP: the machine's tasks take no step, while its timers run out and its sockets fill."""

    def __init__(self, machine):
        self._machine = machine
        self._held = []
        self._queue = _run.GLOBAL_RUN_CONTEXT.runner.runq
        trio.lowlevel.add_instrument(self)

    def task_scheduled(self, task):
        if task.context.get(current_machine) is self._machine:
            assert self._queue.pop() is task
            self._held.append(task)

    def thaw(self):
        trio.lowlevel.remove_instrument(self)
        self._queue.extend(self._held)
