"""Generation's speed against another installation of peerd: `python -m bench.against OTHER/.venv/bin`.

Each has two peers with half of the model, and its own `swarmctl`. They take turns at one greedy stream
without speculation, timed from its first token to its last.
"""

import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from bench.report import parser_for, positive, print_heading, print_table
from bench.swarm import local_swarm, program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = ("generate", "Once upon a time", "--temperature=0", "--ignore-eos", "--no-speculate", "--json")
TOKENS = 128


def tokens_per_second(programs: Path, invite: str) -> float:
    command = [str(programs / "swarmctl"), *REQUEST, f"--max-new-tokens={TOKENS}", "--join", invite]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout is not None
        times = [time.monotonic() for line in client.stdout if '"type": "token"' in line]
    return (TOKENS - 1) / (times[TOKENS - 1] - times[0])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("programs", type=Path, help="the folder with the other peerd and swarmctl")
    parser.add_argument("--rounds", type=positive, default=12)
    parser.add_argument("--quantize", default="none")
    options = parser.parse_args()
    folders = [Path(program("peerd")).parent, options.programs]
    speeds: list[list[float]] = [[], []]
    with ExitStack() as stack:
        swarms = [stack.enter_context(local_swarm(MODEL, str(folder / "peerd"))) for folder in folders]
        for swarm in swarms:
            swarm.start("0:15", "15:30", options=("--quantize", options.quantize))
        for number in range(options.rounds):
            for side in (number % 2, 1 - number % 2):
                speeds[side].append(tokens_per_second(folders[side], swarms[side].invite))
    ratios = [ours / theirs for ours, theirs in zip(*speeds, strict=True)]
    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print_heading(MODEL)
    print_table(["This", "The other", "Ratio"], [[*(f"{statistics.median(s):.1f}" for s in speeds), spread]])


if __name__ == "__main__":
    main()
