"""Runs many storms on all cores, or replays one and prints its log."""

import argparse
import multiprocessing
import sys
import time
import traceback
from unittest import mock

from tests.simulation.observer import Observer
from tests.simulation.storm import run_storm


def failure_of(seed):
    try:
        run_storm(seed)
    except Exception as error:
        return "".join(traceback.format_exception_only(error))
    return None


def replay(seed):
    note = Observer.note

    def show(observer, machine, event, fields):
        note(observer, machine, event, fields)
        print(f"{observer.events[-1][0]:9.4f} {machine:8} {event}", *(f"{k}={v}" for k, v in fields.items()))

    with mock.patch.object(Observer, "note", show):
        run_storm(seed)


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this seed")
    parser.add_argument("--seeds", type=int, default=20_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    if arguments.seed is not None:
        return replay(arguments.seed)
    started, failures = time.monotonic(), 0
    with multiprocessing.Pool(arguments.processes) as pool:
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        for done, failure in enumerate(pool.imap_unordered(failure_of, seeds, chunksize=20), 1):
            failures += failure is not None
            if failure:
                print(failure, flush=True)
            if done % 1000 == 0 or done == arguments.seeds:
                print(f"{done} seeds, {failures} failed, {time.monotonic() - started:.0f} s", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
