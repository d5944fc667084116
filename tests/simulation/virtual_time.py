"""Replayable scheduling, and freezing a machine's tasks. All use of trio's private names is here."""

import contextvars

import trio
import trio.testing
from trio._core import _run

current_machine = contextvars.ContextVar("current_machine", default=None)


def run_seeded(seed, main):
    allowed, _run._ALLOW_DETERMINISTIC_SCHEDULING = _run._ALLOW_DETERMINISTIC_SCHEDULING, True
    _run._r.seed(seed)
    try:
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        _run._ALLOW_DETERMINISTIC_SCHEDULING = allowed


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
