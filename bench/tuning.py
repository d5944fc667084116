"""A step of prompt tuning over two peers, against the same step in local transformers.

Both tune the same prompt on the same batches, in fp32, and take turns. A step is forward, backward and
AdamW. The figures are medians, after one step to warm up. The two loss curves must agree.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

from peerd.research import swarm_model  # before torch is loaded, so that its idle threads sleep

# isort: split
import peft
import torch
import transformers

from bench.report import Conditions, duration, note, parser_for, positive, print_heading, print_table, verdict
from bench.swarm import local_swarm

TARGET = 0.55
PROMPT_TOKENS = 16


def stepper(base: Any) -> Callable[[torch.Tensor], float]:
    torch.manual_seed(0)
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=PROMPT_TOKENS, prompt_tuning_init="SAMPLE_VOCAB"
    )
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW(model.prompt_encoder.parameters(), lr=1e-3)

    def step(ids: torch.Tensor) -> float:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=positive, default=8)
    parser.add_argument("--tokens", type=positive, default=48, help="in a sequence, without the prompt")
    parser.add_argument("--steps", type=positive, default=7)
    parser.add_argument("--peer-threads", type=positive, help="default: what each peer chooses")
    options = parser.parse_args()

    local = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    blocks, conditions = local.config.num_hidden_layers, Conditions()
    threads = ("--threads", str(options.peer_threads)) if options.peer_threads else ()
    with local_swarm(options.model) as swarm:
        swarm.start(f"0:{blocks // 2}", f"{blocks // 2}:{blocks}", options=threads)
        with swarm_model(swarm.invite) as remote:
            steps = {"Local transformers": stepper(local), "Two peers": stepper(remote)}
            seconds: dict[str, list[float]] = {name: [] for name in steps}
            for turn in range(options.steps + 1):
                ids, losses = torch.randint(local.config.vocab_size, (options.batch, options.tokens)), []
                for name in sorted(steps, reverse=bool(turn % 2)):
                    started = time.perf_counter()
                    losses.append(steps[name](ids))
                    seconds[name].append(time.perf_counter() - started)
                    note(f"{name}: {duration(seconds[name][-1])}, loss {losses[-1]:.5f}")
                agree = abs(losses[0] - losses[1]) <= 1e-3 * losses[0]
                conditions.require(agree, f"the losses of step {turn} differ: {losses}")

    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    speeds = {name: medians["Local transformers"] / median for name, median in medians.items()}
    print_heading(f"Tuning {options.model}, {options.batch} x ({PROMPT_TOKENS} + {options.tokens}) tokens")
    print_table(["Where", "Step", "Speed"], ([n, duration(medians[n]), f"{speeds[n]:.2f}"] for n in steps))
    print(f"\n{verdict(f'At least {TARGET} of the local speed', speeds['Two peers'] >= TARGET)}")
    conditions.exit()


if __name__ == "__main__":
    main()
