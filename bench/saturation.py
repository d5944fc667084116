"""No healthy peer is dropped on a saturated machine: `python -m bench.saturation`.

Busy loops, two for each core and at the peers' own priority, run beside an entry and two peers. Three
clients stream without a break, one of them on cold 1,000-token prompts. Requests still running at the
end finish under the same load. No stream may fail or change its route, and no log may name a loss.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import trio

from bench.recovery import MODEL
from bench.report import Conditions, duration, parser_for, positive, print_heading, print_table, verdict
from bench.streams import Prompts, Trace, follow, request
from bench.swarm import local_swarm
from peerd.client import SwarmError, connect

PROMPT_LENGTHS = (16, 200, 1000)
_TOKENS = 64
_SATURATED_PERCENT = 95
_BUSY_LOOP = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(10**6))"


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP, str(os.getpid())]))
            stack.callback(loop.kill)
        yield


async def stream_for(invite: str, seconds: int) -> tuple[list[Trace], list[SwarmError]]:
    traces: list[Trace] = []
    errors: list[SwarmError] = []
    prompts, end = Prompts(), trio.current_time() + seconds

    async def keep_streaming(length: int) -> None:
        try:
            async with connect(invite) as swarm:
                while trio.current_time() < end:
                    traces.append(await follow(swarm, prompts.cold(length), request(_TOKENS)))
        except SwarmError as error:
            errors.append(error)

    async with trio.open_nursery() as nursery:
        for length in PROMPT_LENGTHS:
            nursery.start_soon(keep_streaming, length)
    return traces, errors


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=positive, default=300)
    parser.add_argument("--loops", type=positive, default=2 * (os.cpu_count() or 1), help="busy processes")
    options = parser.parse_args()
    with local_swarm(MODEL) as local:
        local.start("none", "0:15", "15:30")
        with busy_loops(options.loops):
            psutil.cpu_percent()
            traces, errors = trio.run(stream_for, local.invite, options.seconds)
            load = psutil.cpu_percent()
        lines = [line for peer in local.peers for line in peer.log.splitlines()]

    conditions = Conditions()
    conditions.require(load >= _SATURATED_PERCENT, f"the cores were only {load:.0f}% busy")
    rows = [
        ["Processor use", f"{load:.0f}%", verdict(f"{_SATURATED_PERCENT}%", load >= _SATURATED_PERCENT)],
        ["Requests answered", len(traces), ""],
        ["Longest pause", duration(max((trace.longest_pause(since=0) for trace in traces), default=0)), ""],
    ]
    for title, found in [
        ("Requests failed", errors),
        ("Re-routes", [route for trace in traces for route in trace.routes[1:]]),
        ("Losses in the logs", [line for line in lines if "peer lost" in line or "route failed" in line]),
    ]:
        conditions.require(not found, f"{title}: {found[:5]}")
        rows.append([title, len(found), verdict("0", not found)])
    print_heading(f"{MODEL}, {options.loops} busy loops for {options.seconds} s")
    print_table(["Measure", "Figure", "Target"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
