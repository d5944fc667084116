"""The transformers path over two peers, against the same model's `generate` in one process.

Both decode greedily from the same prompts, in turns, with the same threads, device and dtype, and without
speculation. A rate runs from the first token to the last. With several sessions, `generate` takes them as one
batch. The ratio is the median over the rounds, of the two rates of each round.
"""

import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
import trio

from bench.report import Conditions, note, parser_for, positive, print_heading, print_table, verdict
from bench.speed.contenders import model_spans, on_swarm
from bench.streams import Prompts, Trace, follow, joint_rate, request
from bench.swarm import local_swarm
from peerd.client import Swarm
from peerd.engine.choice import EngineOptions
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.hardware.devices import choose_devices

TARGET = 0.85


@functools.cache
def _load(model: str, device: str, threads: int) -> Any:
    import torch
    import transformers

    from peerd.engine.torch import Numerics

    torch.set_num_threads(threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the peers
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = Numerics.choose(device, "none", open_checkpoint(model, progress=lambda *_: None).config).dtype
    whole: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, use_kernels=False)
    return whole.to(device)


def _generate(model: str, device: str, threads: int, prompts: list[list[int]], tokens: int) -> list[Trace]:
    import torch

    traces = [Trace() for _ in prompts]

    def stamp(ids: torch.Tensor, _scores: object, **_: object) -> torch.Tensor:
        for trace, token in zip(traces, ids[:, -1].tolist(), strict=True):
            trace.ids.append(token)
            trace.times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool, device=device)

    _load(model, device, threads).generate(
        torch.tensor(prompts, device=device),
        do_sample=False,
        max_new_tokens=tokens,
        eos_token_id=None,
        stopping_criteria=[stamp],
    )
    return traces


async def _through_peers(prompts: list[list[int]], tokens: int, swarm: Swarm) -> list[Trace]:
    traces = [Trace() for _ in prompts]
    async with trio.open_nursery() as nursery:
        for prompt, trace in zip(prompts, traces, strict=True):
            nursery.start_soon(follow, swarm, prompt, request(tokens), trace)
    return traces


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--device", default="cpu", help="cpu, cuda:N, mps or auto")
    parser.add_argument("--threads", type=positive, default=psutil.cpu_count(logical=False) or 1)
    parser.add_argument("--sessions", type=positive, nargs="+", default=[1, 8])
    parser.add_argument("--context", type=positive, default=32, help="tokens in each prompt")
    parser.add_argument("--tokens", type=positive, default=32, help="tokens to time in each answer")
    parser.add_argument("--rounds", type=positive, default=5)
    chosen = parser.parse_args()

    checkpoint = open_checkpoint(chosen.model, progress=lambda *_: None)
    device = choose_devices([chosen.device], checkpoint, EngineOptions(chosen.threads))[0].name
    options = ("--engine", "transformers", "--device", device, "--threads", str(chosen.threads))
    source, conditions, rows = Prompts(), Conditions(), []
    with (
        local_swarm(chosen.model) as swarm,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as alone,
    ):
        generate = functools.partial(alone.submit, _generate, chosen.model, device, chosen.threads)
        warm_up = generate([source.cold(8)], 2)
        swarm.start(*model_spans(chosen.model, 2), options=options)
        warm_up.result()
        for sessions in chosen.sessions:
            rates = []
            for _ in range(chosen.rounds):
                prompts = [source.cold(chosen.context) for _ in range(sessions)]
                theirs = generate(prompts, chosen.tokens + 1).result()
                ours = on_swarm(swarm.invite, functools.partial(_through_peers, prompts, chosen.tokens + 1))
                rates.append((joint_rate(ours), joint_rate(theirs)))
                note(f"{sessions} at once: peerd {rates[-1][0]:.1f}, generate {rates[-1][1]:.1f} tokens/s")
                # In 16 bits, rounding soon sends the answers to random prompts different ways.
                same = [trace.ids for trace in ours] == [trace.ids for trace in theirs]
                conditions.require(same or device != "cpu", "the peers' tokens are not those of generate")
            ratio = statistics.median(split / whole for split, whole in rates)
            medians = [f"{statistics.median(each):.1f}" for each in zip(*rates, strict=True)]
            target = verdict(str(TARGET), ratio >= TARGET) if (device, sessions) == ("cpu", 1) else ""
            rows.append([sessions, *medians, f"{ratio:.2f}", target])

    print_heading(f"{chosen.model} on {device} with {chosen.threads} threads")
    print_table(["Sessions", "Two peers, tokens/s", "generate, tokens/s", "Ratio", "Target"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
