"""What a token costs outside the kernel, on more and more peers: `python -m bench.hop`. Linux only.

Real peers on loopback decode one stream, and note the clocks round each call of the kernel. The median is
the figure for an idle machine. On a busy one, go by the best tenth of the tokens and by processor time.
"""

import itertools
import os
import shlex
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import trio

from bench import report
from bench.kernel import MODEL
from bench.streams import Prompts, follow, request
from bench.swarm import local_swarm
from bench.timed_peer import KernelCall, read_calls
from peerd.client import connect
from peerd.engine.files.checkpoint import open_checkpoint

_WARMING_TOKENS = 16


@dataclass(frozen=True)
class Costs:
    """Seconds for each token."""

    ids: list[int]
    whole: float
    outside: float
    best_outside: float
    loops: list[float]  # of processor, by peer. The first is also the entry
    computes: list[float]
    client: float


async def decode(invite: str, tokens: int, temperature: float) -> tuple[list[int], float]:
    """The ids, and this process's processor seconds for each."""
    async with connect(invite) as swarm:
        began = time.process_time()
        trace = await follow(swarm, Prompts().cold(8), request(tokens, temperature=temperature, seed=1))
        return trace.ids, (time.process_time() - began) / tokens


def reckon(ids: list[int], client: float, peers: list[list[KernelCall]]) -> Costs:
    ends = [call.ended for call in peers[-1] if call.head][-len(ids) :][_WARMING_TOKENS:]
    wholes, outsides = [], []
    for start, end in itertools.pairwise(ends):
        inside = sum(
            call.ended - call.began for calls in peers for call in calls if start < call.ended <= end
        )
        wholes.append(end - start)
        outsides.append(end - start - inside)
    steps = [[call for call in calls if call.ended > ends[0] and not call.head] for calls in peers]
    pairs = [list(itertools.pairwise(calls)) for calls in steps]
    return Costs(
        ids,
        statistics.median(wholes),
        statistics.median(outsides),
        statistics.quantiles(outsides, n=10)[0],
        [statistics.median(b.loop_seconds - a.loop_seconds for a, b in each) for each in pairs],
        [statistics.median(b.compute_seconds - a.compute_seconds for a, b in each) for each in pairs],
        client,
    )


def measure(model: str, peers: int, tokens: int, temperature: float, options: list[str]) -> Costs:
    blocks = open_checkpoint(model, progress=lambda *_: None).info.blocks
    with tempfile.TemporaryDirectory() as folder:
        program, files = Path(folder, "peerd"), [Path(folder, str(index)) for index in range(peers)]
        program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m bench.timed_peer "$@"\n')
        program.chmod(0o700)
        with local_swarm(model, str(program)) as swarm:
            for index, file in enumerate(files):
                span = f"{blocks * index // peers}:{blocks * (index + 1) // peers}"
                swarm.launch(span, *options, environment={"KERNEL_CALLS": str(file)}).wait_ready()
            ids, client = trio.run(decode, swarm.invite, _WARMING_TOKENS + tokens, temperature)
        return reckon(ids, client, [read_calls(file) for file in files])


def main() -> None:
    parser = report.parser_for(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", type=report.positive, nargs="+", default=[1, 2, 4])
    parser.add_argument("--tokens", type=report.positive, default=200)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--options", type=shlex.split, default="--quantize int8", help="for each peer")
    given = parser.parse_args()
    busy = os.getloadavg()[0] > (os.cpu_count() or 1)
    costs = {n: measure(given.model, n, given.tokens, given.temperature, given.options) for n in given.peers}

    def ms(*seconds: float) -> str:
        return " + ".join(f"{1000 * each:.2f}" for each in seconds)

    report.print_heading(f"Milliseconds for a token of {given.model}")
    walls = "Peers", "Whole", "Kernel's share", "Outside it", "Best tenth"
    report.print_table(
        (*walls, "Processor: loops", "Compute threads", "Client"),
        (
            (
                *(peers, ms(each.whole), f"{1 - each.outside / each.whole:.0%}"),
                *(ms(each.outside), ms(each.best_outside), ms(*each.loops), ms(*each.computes)),
                ms(each.client),
            )
            for peers, each in costs.items()
        ),
    )
    fewest, most = min(costs), max(costs)
    if most > fewest:
        added = (costs[most].outside - costs[fewest].outside) / (most - fewest)
        spent = [sum(costs[peers].loops + costs[peers].computes) for peers in (fewest, most)]
        print(f"\nOne more peer takes {ms((spent[1] - spent[0]) / (most - fewest))} ms of processor.")
        verdict = f"It adds {ms(added)} ms to a token. {report.verdict('At most 0.5', added <= 0.0005)}"
        print("The machine was too busy to tell what it adds to a token." if busy else verdict)
    conditions = report.Conditions()
    conditions.require(all(each.ids == costs[most].ids for each in costs.values()), "the tokens differ")
    conditions.exit()


if __name__ == "__main__":
    main()
