"""Two machines against one: `python -m bench.machines`. It needs Linux.

A machine is an int8 peer with one thread, a core of its own and a loopback address of its own. A proxy
between the two adds latency and limits bandwidth. The client runs on the first machine, and enters there.
Contenders take turns and get the same requests, which no peer has seen. Their tokens must be the same, in
the timed rounds and in a sampled warm-up. Ratios are medians of each round's ratio.

Two machines hold half of the blocks each (`even`), or halves that count the output head (`balanced`), or
all blocks (`whole`), so that the entry chooses the route.

Rows:
  prompt    2,000 tokens, from the request to the first token.
  sessions  Eight sessions of 48 tokens, in total; half of them sample.
  edit      One stream corrects the spelling of a given text, and both sides speculate.
  chat      One stream answers a question with `--chat-model`. The two are 5 ms apart and have `--draft`
            on the first; the one does not speculate.
  stream    One stream of 48 tokens, without speculation.
  costs     The kernel's costs on one core, for the simulator, and how much the two cores slow each other.

Each row's figures replace its earlier ones in `--results`, from which `bench.machines.chart` draws.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

from bench.machines.costs import measure_costs, measure_crowding
from bench.machines.figures import RESULTS, Figures, Measured, print_ratios
from bench.machines.rig import Layout, Link, Rig, on_core
from bench.machines.rows import CHAT_ROUND_TRIP, ROWS, Row, edit_script
from bench.report import Conditions, note, parser_for, positive, print_heading, ratio_cells
from bench.speed.contenders import in_turns, on_swarm

FAMILY = "HuggingFaceTB/SmolLM2"


def race(
    row: Row, invites: dict[Layout, str], rounds: int, conditions: Conditions
) -> dict[Layout, list[float]]:
    speeds: dict[Layout, list[float]] = {layout: [] for layout in invites}
    answers: dict[int, list[list[int]]] = {}
    for index, layout in in_turns(list(invites), 1 + rounds):
        speed, traces = on_swarm(invites[layout], row.workload(index, layout))
        ids = [trace.ids for trace in traces]
        same = answers.setdefault(index, ids) == ids
        conditions.require(same, f"{row.title}: other tokens in round {index}, at {layout}")
        conditions.require(all(len(trace.routes) == 1 for trace in traces), f"{row.title}: a route failed")
        legs = " ".join(f"{leg.start}:{leg.end}" for leg in traces[0].routes[0].legs)
        note(f"{f'round {index}' if index else 'warm-up'}: {row.title}, {layout} ({legs}): {speed:.4g}")
        if index:
            speeds[layout].append(speed)
    return speeds


def main() -> None:
    parser, names = parser_for(__doc__), [*ROWS, "costs"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="ROW")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--model", default=f"{FAMILY}-360M-Instruct")
    parser.add_argument("--chat-model", default=f"{FAMILY}-1.7B-Instruct")
    parser.add_argument("--draft", default=f"{FAMILY}-135M-Instruct")
    parser.add_argument("--round-trip", type=positive, default=2, metavar="MS")
    parser.add_argument("--mbit", type=positive, default=100, help="a second, in each direction")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="JSON")
    options = parser.parse_args()
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        sys.exit("this benchmark needs Linux and two cores")
    link, conditions = Link(options.round_trip / 1000, options.mbit * 1e6 / 8), Conditions()
    figures, fresh, crowding = Figures.load(options.results, options.model, link), {}, []
    try:
        for name in (name for name in ROWS if name in options.only):
            row, rig = ROWS[name], Rig(options.model, link, cores)
            if name == "chat":
                rig = Rig(options.chat_model, link._replace(round_trip=CHAT_ROUND_TRIP), cores, options.draft)
            with ExitStack() as running:
                invites = {layout: running.enter_context(rig.swarm(layout)) for layout in row.layouts}
                with on_core(cores[0]):
                    fresh[name] = Measured(rig.model, race(row, invites, options.rounds, conditions))
                if name == "edit":
                    figures.script = on_swarm(invites["one"], edit_script)
        if "costs" in options.only:
            crowding = measure_crowding(options.model, cores, options.rounds)
            with on_core(cores[0]):
                figures.costs = measure_costs(options.model, options.rounds)
    finally:  # the rows that were measured are worth having even if a later one fails
        print_heading(f"{options.rounds} rounds, {link}")
        print_ratios(fresh)
        if crowding:
            median, extremes, _ = ratio_cells(crowding, None)
            print(f"\nA token takes {median} times as long ({extremes}) while the other core decodes.")
        if not conditions.failures:
            figures.rows |= fresh
            figures.save(options.results)
    conditions.exit()


if __name__ == "__main__":
    main()
