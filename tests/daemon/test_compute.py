import threading
import weakref
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from peerd.daemon.compute import open_compute_thread


async def test_callers_that_are_cancelled_still_wait_and_each_gets_its_own_result():
    go, results = threading.Event(), {}

    async def call(number):
        results[number] = await compute(lambda: go.wait(10) and number)
        await trio.lowlevel.checkpoint()
        results.clear()

    with open_compute_thread() as compute:
        async with trio.open_nursery() as nursery:
            for number in (1, 2, 3):
                nursery.start_soon(call, number)
            await wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                await wait_all_tasks_blocked()
            waiting = len(nursery.child_tasks)
            go.set()
        assert waiting == 3 and results == {1: 1, 2: 2, 3: 3}
        assert await compute(lambda: 4) == 4


async def test_an_error_reaches_its_caller_and_an_idle_thread_holds_nothing():
    with open_compute_thread() as compute:
        with pytest.raises(ZeroDivisionError):
            await compute(lambda: 1 / 0)
        cache = set()
        held = weakref.ref(cache)
        await compute(partial(lambda given: given, cache))
        del cache
        assert held() is None
