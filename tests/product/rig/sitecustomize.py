"""Rigs a `peerd` that has this folder on its PYTHONPATH, so that the product needs no hooks for tests.

Files beside the peer's state folder steer it; `tests/product/harness.py` writes them.
"""

import json
import os
import sys
import time
from pathlib import Path


def order(name):
    try:
        return float(STATE.with_suffix(f".{name}").read_text())
    except FileNotFoundError:
        return None


def wait_while(name, applies):
    while (value := order(name)) is not None and applies(value):
        STATE.with_suffix(".held").touch()
        time.sleep(0.005)


def rig_engine():
    from peerd.engine.runner import Runner

    make, run = Runner.__init__, Runner.run

    def rigged_make(self, *arguments):
        wait_while("hold", lambda length: length == 0)
        make(self, *arguments)

    def rigged_run(self, batch):
        wait_while("hold", lambda length: any(len(work.tokens) >= length for work in batch))
        time.sleep((order("slow") or 0) * sum(len(work.tokens) - work.position for work in batch))
        if any(order("poison") in work.tokens for work in batch):
            with STATE.with_suffix(".raised").open("a") as batches:
                print(len(batch), file=batches)
            raise RuntimeError("rigged to fail")
        return run(self, batch)

    Runner.__init__, Runner.run = rigged_make, rigged_run


def record_longest_queue():
    from peerd.network.outbox import Outbox

    queue, longest = Outbox.queue, 0

    def rigged_queue(self, frame, lane):
        nonlocal longest
        queue(self, frame, lane)
        if self.unsent_bytes > longest:
            longest = self.unsent_bytes
            STATE.with_suffix(".draft").write_text(str(longest))
            STATE.with_suffix(".draft").replace(STATE.with_suffix(".queued"))

    Outbox.queue = rigged_queue


def shift_wall_clock(seconds):
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + seconds * 10**9
    time.time = lambda: time.time_ns() / 1e9


def set_limits(values):
    from peerd.protocol import limits

    vars(limits).update(values)


if "RIG_LIMITS" in os.environ:
    set_limits(json.loads(os.environ["RIG_LIMITS"]))
if "RIG_QUEUES" in os.environ:
    record_longest_queue()
if "RIG_CLOCK" in os.environ:
    shift_wall_clock(int(os.environ["RIG_CLOCK"]))
if "--state-dir" in sys.orig_argv:  # and not one of its children
    STATE = Path(sys.orig_argv[sys.orig_argv.index("--state-dir") + 1])
    rig_engine()
