"""Tunes a prompt through a swarm, so that the model says which of three words is the animal.

python examples/tune_prompt.py            # starts two local peers of SmolLM2-135M
python examples/tune_prompt.py INVITE     # uses a running swarm
"""

import argparse
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from peerd.research import swarm_model  # before torch is loaded, so that its idle threads sleep

# isort: split
import peft
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANIMALS = ["cat", "dog", "horse", "cow", "sheep", "lion", "bear", "wolf", "fox", "rabbit", "tiger", "goat"]
THINGS = ["table", "car", "spoon", "house", "book", "lamp", "shoe", "train", "door", "clock", "cup", "road"]
HELD_OUT = 32
BATCH = 8


@contextmanager
def local_peers() -> Iterator[str]:
    """Gives an invite. The peers stop when their stdin closes."""
    with ExitStack() as stack:
        folder, invite = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        for index, blocks in enumerate(["0:15", "15:30"]):
            command = [Path(sys.executable).with_name("peerd"), MODEL, "--blocks", blocks]
            command += ["--state-dir", folder / str(index), "--listen", "127.0.0.1:0", "--stop-with-stdin"]
            command += ["--log-level", "warning", *(["--join", invite] if invite else [])]
            peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            line = stack.enter_context(peer).stdout.readline()
            if not line.startswith("ready "):
                sys.exit("A peer did not start; its message is above.")
            invite = line.split()[1]
        yield invite


def make_task(count: int) -> list[tuple[str, str]]:
    """Questions and their answers, all different."""
    chance, task = random.Random(0), {}
    while len(task) < count:
        animal = chance.choice(ANIMALS)
        words = chance.sample([animal, *chance.sample(THINGS, 2)], 3)
        task[f"Words: {', '.join(words)}. Answer:"] = f" {animal}"
    return list(task.items())


def encode(tokenizer: Any, question: str, answer: str) -> dict[str, list[int]]:
    asked, answered = tokenizer.encode(question), tokenizer.encode(answer, add_special_tokens=False)
    return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}


def tune(base: Any, steps: int, output: str) -> None:
    tokenizer, task = base.tokenizer, make_task(HELD_OUT + 512)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
    examples = [encode(tokenizer, *pair) for pair in task]
    transformers.set_seed(0)
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=8, prompt_tuning_init="SAMPLE_VOCAB"
    )
    model = peft.get_peft_model(base, config)
    arguments = transformers.TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=0.03,
        logging_steps=5,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=examples[HELD_OUT:],
        eval_dataset=examples[:HELD_OUT],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
    model.save_pretrained(output)
    print(f"The prompt is in {output}")
    for question, _ in task[:3]:
        ids = model.generate(**tokenizer(question, return_tensors="pt"), max_new_tokens=1, do_sample=False)
        print(tokenizer.decode(ids[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("invite", nargs="?")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="tuned-prompt", help="the folder for the prompt")
    options = parser.parse_args()
    swarm = nullcontext(options.invite) if options.invite else local_peers()
    with swarm as invite, swarm_model(invite) as model:
        tune(model, options.steps, options.output)


if __name__ == "__main__":
    main()
