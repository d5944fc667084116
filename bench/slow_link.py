"""A crowd on a slow link: `python -m bench.slow_link`.

Two peers and the client share a network namespace, all of whose traffic waits in one queue that `tc` drains
at 5 Mbit/s. A stream runs while long prompts arrive together, and one of those is cancelled. It needs
`unshare`, `ip` and `tc`.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import trio

from bench.report import Conditions, duration, note, parser_for, positive, print_heading, print_table
from bench.streams import Prompts, Trace, follow, is_idle, request, wait_until_idle
from bench.swarm import LocalSwarm, local_swarm
from peerd.client import Swarm, SwarmError, connect
from peerd.protocol import limits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RIG = Path(__file__).parents[1] / "tests" / "product" / "rig"  # which records each peer's longest queue
STREAM_TOKENS = 1000
CACHE = "2GB"  # room for every prompt, so that only the link holds them back


class Crowd:
    def __init__(self, swarm: Swarm, prompts: Prompts, conditions: Conditions) -> None:
        self._swarm, self._prompts, self._conditions = swarm, prompts, conditions
        self.endings: Counter[str] = Counter()
        self.traces: list[Trace] = []
        self.streams: list[Trace] = []
        self.cancel_seconds = self.slowest_refusal = 0.0

    async def gather(self, count: int, tokens: int) -> None:
        async with trio.open_nursery() as streaming:
            await streaming.start(self._stream)
            async with trio.open_nursery() as asking:
                await asking.start(self._cancel, tokens)
                for _ in range(count - 1):
                    asking.start_soon(self._ask, tokens)
            streaming.cancel_scope.cancel()

    async def _stream(self, task_status: trio.TaskStatus[None]) -> None:
        def note_start(trace: Trace) -> None:
            if len(self.streams) == 1 and len(trace.times) == 2:
                task_status.started()

        while True:
            self.streams.append(Trace())
            await follow(
                self._swarm, self._prompts.cold(4), request(STREAM_TOKENS), self.streams[-1], note_start
            )

    async def _ask(self, tokens: int) -> None:
        self.traces.append(trace := Trace())
        try:
            await follow(self._swarm, self._prompts.cold(tokens), request(2), trace)
            self.endings["answered"] += 1
        except SwarmError as error:
            self.endings[error.code] += 1
            self.slowest_refusal = max(self.slowest_refusal, time.perf_counter() - trace.began)

    async def _cancel(self, tokens: int, task_status: trio.TaskStatus[None]) -> None:
        """Once its second step is through, when the others fill the link and its next steps wait there."""
        try:
            async with self._swarm.generate(self._prompts.cold(tokens), **request(2)) as stream:
                task_status.started()
                async for event in stream.events():
                    if getattr(event, "done", 0) == 2 * limits.STEP_TOKENS:
                        cancelled = time.perf_counter()
                        stream.cancel()
        except SwarmError as error:
            self.cancel_seconds = time.perf_counter() - cancelled
            self.endings[error.code] += 1
            confirmed = [leg.confirmed for leg in error.closed] == [True, True]
            self._conditions.require(confirmed, "a cancel was not confirmed")


async def measure(
    peers: LocalSwarm, options: argparse.Namespace, conditions: Conditions
) -> list[list[object]]:
    rows: list[list[object]] = []
    prompts = Prompts(ids=range(10, 300))
    async with connect(peers.invite) as swarm:
        for count in options.prompts:
            note(f"{count} prompts")
            crowd, began = Crowd(swarm, prompts, conditions), time.perf_counter()
            await crowd.gather(count, options.tokens)
            seconds = time.perf_counter() - began
            rerouted = sum(peer.log.count("route failed") for peer in peers.peers)
            queued = max(int(peer.state_dir.with_suffix(".queued").read_text()) for peer in peers.peers)
            pause = max(trace.longest_pause(0) for trace in crowd.streams if len(trace.times) > 1)
            conditions.require(not rerouted, "a route failed")
            conditions.require(queued < 1.25 * limits.BACKLOG_BYTES, f"a peer queued {queued:,} bytes")
            conditions.require(
                set(crowd.endings) <= {"answered", "busy", "cancelled"} and crowd.endings["cancelled"] == 1,
                f"the requests ended as {dict(crowd.endings)}",
            )
            conditions.require(is_idle(await wait_until_idle(swarm, 2), 2), "something was left behind")
            busy = crowd.endings["busy"]
            endings = [
                crowd.endings["answered"],
                f"{busy}, within {crowd.slowest_refusal:.0f} s" if busy else 0,
            ]
            times = [f"{seconds:.0f} s", duration(pause), duration(crowd.cancel_seconds)]
            rows.append([count, *endings, *times, rerouted, f"{queued / 1e6:.2f} MB"])
    return rows


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--spans", nargs=2, default=["0:15", "15:30"])
    parser.add_argument("--prompts", type=positive, nargs="+", default=[8, 60], help="the size of each crowd")
    parser.add_argument("--tokens", type=positive, default=1200, help="in each prompt")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        with local_swarm(options.model) as peers:  # downloads the model, which the namespace cannot
            peers.start(options.spans[0])
        again = [sys.executable, "-m", "bench.slow_link", "--inside", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *again])
    environment = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    for command in (
        "ip link set lo up mtu 1500",
        "tc qdisc add dev lo root tbf rate 5mbit burst 16kb latency 400ms",
    ):
        subprocess.run(command.split(), check=True, env=environment)
    conditions = Conditions()
    with local_swarm(options.model) as peers:
        for span in options.spans:
            rigged = {"PYTHONPATH": str(RIG), "RIG_QUEUES": "1", "HF_HUB_OFFLINE": "1"}
            peers.launch(span, "--threads", "1", "--attn-cache-size", CACHE, environment=rigged).wait_ready()
        rows = trio.run(measure, peers, options, conditions)
    print_heading(f"{options.tokens:,}-token prompts beside a stream, at 5 Mbit/s")
    header = [
        "Prompts",
        "Answered",
        "Busy",
        "In all",
        "Longest pause",
        "Cancel",
        "Re-routes",
        "Longest queue",
    ]
    print_table(header, rows)
    conditions.exit()


if __name__ == "__main__":
    main()
