"""peerd against llama.cpp and transformers, on one model in one run: `python -m bench.speed`.

Contenders take turns within each round. Speeds are medians over the rounds, and ratios are medians of
each round's ratio. peerd is two real peers with half of the blocks each, timed at a client, with
speculation off except in `edit`. Every process that computes has `--threads` threads. The targets are
set for two threads. The first run also builds llama.cpp and finds its best settings. Each swarm on
peerd's kernel must first give one peer's tokens, greedy and sampled.

The contenders `gguf` (peerd's kernel), `llamacpp` (peerd's llama.cpp engine), `q4_k_m` (llama.cpp),
`rpc_q4_k_m` (llama.cpp over two RPC servers) and `fork` run the very same file: `--model` if that is a GGUF
file, or else a Q4_K_M that llama.cpp makes of it. With `--device`, all peers and servers share that GPU.

Rows:
  decode    32 tokens after a 128-token prompt, from the first token to the last. Its share of the memory
            ceiling counts weights alone, at their nominal bits, against the same round's bandwidth.
  token     `decode` against the kernel alone, which has all blocks in one process.
  long      `decode` after 2,048 tokens.
  batch     Eight such sessions at once, in total.
  prompt    512 tokens that no peer has seen, from the request to the first token.
  latency   `decode` across three machines, any two of them a 20 ms round trip apart through the same
            delaying proxy. Two hold the blocks. The user's holds none: it runs llama.cpp's client, or
            peerd's client and an entry with `--blocks none`.
  edit      The same machines correct the spelling of a given text with `--edit-model`. peerd speculates,
            and must give the tokens that it gives without. llama.cpp's benchmark does not speculate.
  cached    The first token of a 2,016-token prompt whose first 2,000 are cached, against cold.
  pause     A stream's longest pause while another session's 4,000-token prompt is read, once.
  peers     `decode` over 1, 2, 4 and 8 peers, which gives the cost of a hop.
  kernel    `bench.kernel`: the kernel alone, against memory bandwidth.
"""

from pathlib import Path

from bench.kernel import MODEL, processor_name
from bench.llama.build import device_option
from bench.llama.run import forget_settings
from bench.report import Conditions, parser_for, positive, print_heading
from bench.speed.chart import chart
from bench.speed.results import CONTENDERS, ON_GPU, ROWS, SAME_FILE, Results
from bench.speed.rounds import Plan, Race


def main() -> None:
    usual = [name for name in CONTENDERS if name not in ("int4", "q4_0", *SAME_FILE)]
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--edit-model", default=f"{MODEL}-Instruct")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--device", type=device_option, default="cpu", help="cpu, mps, cuda:N or vulkan:N")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=usual,
        metavar="NAME",
        help=f"default: {' '.join(usual)}; there are also int4 q4_0 {' '.join(SAME_FILE)}",
    )
    parser.add_argument("--fork", type=Path, metavar="LLAMA_BENCH", help="also race this other llama-bench")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also draw the speeds in this file")
    parser.add_argument("--retune", action="store_true", help="measure llama.cpp's best settings again")
    parser.add_argument(
        "--untuned", action="store_true", help="save time by leaving llama.cpp at its defaults"
    )
    options = parser.parse_args()
    if options.retune:
        forget_settings()
    if "fork" in options.contenders and not options.fork:
        parser.error("name the fork's llama-bench with --fork")
    contenders = [
        name for name in CONTENDERS if name in options.contenders or (name == "fork" and options.fork)
    ]
    if options.device != "cpu" and not set(contenders) <= set(ON_GPU):
        parser.error(f"on a GPU, choose --contenders from: {' '.join(ON_GPU)}")
    plan = Plan(
        options.model,
        options.edit_model,
        options.threads,
        options.rounds,
        options.only,
        contenders,
        options.fork,
        not options.untuned,
        options.device,
    )
    results, conditions = Results(model=plan.model), Conditions()
    subject = f"{plan.model}, {plan.threads} threads, {plan.rounds} rounds"
    if plan.device != "cpu":
        subject += f", with {plan.device}"
    if "edit" in plan.rows:
        subject += f", editing with {plan.edit_model.rpartition('/')[2]}"
    try:
        Race(plan, results, conditions).run()
    finally:  # the groups that were measured are worth having even if a later one fails
        print_heading(subject)
        results.print()
    if options.chart:
        options.chart.write_text(chart(results, [subject, f"Tokens a second on {processor_name()}"]))
    conditions.exit()


if __name__ == "__main__":
    main()
