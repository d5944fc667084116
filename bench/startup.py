"""How soon a new swarm answers, and how long `swarmctl status` takes: `python -m bench.startup`.

The model is already downloaded. Each round launches two peers with empty state folders, the second as
soon as the first has printed its invite, then `swarmctl generate`. The clock runs from the first launch
to the first token that the command prints. `swarmctl status` is timed as a whole process.
"""

import json
import statistics
import subprocess
import time

import psutil

from bench.kernel import MODEL
from bench.llama.build import model_folder
from bench.report import Conditions, duration, parser_for, positive, print_heading, print_table, verdict
from bench.speed.contenders import model_spans
from bench.swarm import clean_environment, local_swarm, program

TARGETS = {"Launch to first token": 15.0, "`swarmctl status`": 1.5, "`swarmctl status --join`": 1.5}


def _first_token_at(invite: str) -> float:
    command = [program("swarmctl"), "generate", "The capital of France is", "--json", "--join", invite]
    command += ["--max-new-tokens", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as process:
        assert process.stdout is not None
        events = [(json.loads(line), time.perf_counter()) for line in process.stdout]
    if process.returncode:
        raise RuntimeError(f"swarmctl generate failed: {events}")
    return next(moment for event, moment in events if event["type"] == "token")


def _status_seconds(*way_in: str) -> float:
    began = time.perf_counter()
    command = [program("swarmctl"), "status", *way_in]
    subprocess.run(command, stdout=subprocess.DEVNULL, env=clean_environment(), check=True)
    return time.perf_counter() - began


def measure(model: str, spans: list[str], conditions: Conditions) -> tuple[float, float, float]:
    with local_swarm(model) as local:
        began = time.perf_counter()
        peers = local.start(*spans)
        first_token = _first_token_at(local.invite) - began
        children = [child for peer in peers for child in psutil.Process(peer.process.pid).children()]
        conditions.require(not children, f"a peer is more than one process: {children}")
        local_status = _status_seconds("--state-dir", str(peers[0].state_dir))
        return first_token, local_status, _status_seconds("--join", local.invite)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()
    model_folder(options.model)
    spans, conditions = model_spans(options.model, 2), Conditions()
    rounds = [measure(options.model, spans, conditions) for _ in range(options.rounds)]
    rows = []
    for (title, target), seconds in zip(TARGETS.items(), zip(*rounds, strict=True), strict=True):
        goal = verdict(duration(target), max(seconds) <= target)
        rows.append([title, duration(statistics.median(seconds)), duration(max(seconds)), goal])
    print_heading(f"{options.model}, {options.rounds} rounds")
    print_table(["Measure", "Median", "Worst", "Target for the worst"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
