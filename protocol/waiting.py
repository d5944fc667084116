"""Where one task waits to be woken, in fewer calls than trio's `ParkingLot` makes."""

from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled


class ParkingSpace:
    __slots__ = ("task",)

    def __init__(self) -> None:
        self.task: Task | None = None

    async def park(self) -> None:
        assert self.task is None, "two tasks wait in one place"
        self.task = current_task()
        await wait_task_rescheduled(self._leave)

    def unpark(self) -> None:
        """Does nothing if nobody waits."""
        if (task := self.task) is not None:
            self.task = None
            reschedule(task)

    def _leave(self, _: object) -> Abort:
        self.task = None
        return Abort.SUCCEEDED
