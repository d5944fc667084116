"""What each format costs in accuracy, beside llama.cpp's: `python -m bench.quality`.

Every contender reads the same tokens, and is scored against the exact kernel, whose float32 logits the
tests hold to those of transformers. llama.cpp's come from `llama-perplexity`, which saves only the second
half of each context, so only those positions count for anyone.

With `--gguf`, both run the very same files, and the reference is float32 arithmetic on each file's values.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.kernel import MODEL
from bench.llama.build import gguf, tool
from peerd.engine import native
from peerd.engine.backend import Floats, Segment, Weights
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.files.gguf.storage import KEY
from peerd.engine.files.gguf.weights import read_floats
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks

MODELS = (MODEL, "HuggingFaceTB/SmolLM2-1.7B")
CONTEXT = 512
SCORED = slice(CONTEXT // 2, CONTEXT - 1)
# llama.cpp saves logits no further than this below the largest, so all contenders are clipped alike.
LOGIT_RANGE = 16
OURS = {
    "peerd, float16 cache": native.Formats(cache_dtype="float16"),
    "peerd int8": native.Formats("int8"),
    "peerd int4": native.Formats("int4"),
}
THEIRS = ("Q8_0", "Q4_0")

# Prose and code from Python's reference manual, as `help` shows it.
_TOPICS = ("execmodel", "objects", "exceptions", "function", "import", "class", "try", "calls")
_MOST_CHARACTERS_PER_CONTEXT = 6 * CONTEXT

Ids = NDArray[np.int32]  # [contexts, CONTEXT]


@dataclass(frozen=True)
class Quality:
    name: str
    weight_bytes: int
    divergence: float  # the mean over positions of KL(float32, contender), in nats
    divergence_error: float  # that mean's standard error, taking positions as independent
    agreement: float  # the share of positions with the same likeliest token


class Widened:
    """A GGUF file's weights, as if it held their exact values in float32."""

    def __init__(self, weights: Weights) -> None:
        self._weights, storage = weights, weights.config[KEY]
        tensors = {name: ("F32", shape) for name, (_, shape) in storage["tensors"].items()}
        self.config: Mapping[str, Any] = {**weights.config, KEY: storage | {"tensors": tensors}}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        return "float32", self._weights.describe(name)[1]

    def read(self, name: str, start: int = 0, end: int | None = None) -> Floats:
        return read_floats(self._weights, name, start, end)

    def read_bytes(self, name: str, start: int = 0, end: int | None = None) -> NDArray[np.uint8]:
        return self.read(name, start, end).view(np.uint8)


def sample_text(contexts: int) -> str:
    text = "\n".join(topics[name] for name in _TOPICS)
    if len(text) < contexts * _MOST_CHARACTERS_PER_CONTEXT:
        raise SetupError(f"the text is too short for {contexts} contexts")
    return text[: contexts * _MOST_CHARACTERS_PER_CONTEXT]


def llama_logits(weights: Path, contexts: int, threads: int) -> tuple[Ids, Floats]:
    """The tokens that llama.cpp read, and its logits at the scored positions."""
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(sample_text(contexts), encoding="utf-8")
        options = {"-m": weights, "-f": text, "--kl-divergence-base": saved, "-t": threads}
        options |= {"-c": CONTEXT, "-b": CONTEXT, "--chunks": contexts}
        command = [str(tool("llama-perplexity")), *(str(part) for pair in options.items() for part in pair)]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            raise SetupError(f"llama-perplexity failed:\n{ended.stderr[-2000:]}")
        with saved.open("rb") as file:
            file.seek(len("_logits_"))
            _, vocabulary, contexts = np.fromfile(file, np.int32, 3).tolist()
            ids = np.fromfile(file, np.int32, contexts * CONTEXT).reshape(contexts, CONTEXT)
            row = [("step", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)]
            rows = np.fromfile(file, np.dtype(row))
    return ids, rows["step"][:, None] * rows["steps"][:, :vocabulary]


def open_weights(model: str) -> tuple[Weights, Blocks]:
    checkpoint = open_checkpoint(model, progress=lambda *_: None)
    return checkpoint.weights(lambda *_: None), Blocks(0, checkpoint.info.blocks)


def kernel_logits(
    weights: Weights, blocks: Blocks, formats: native.Formats, ids: Ids, threads: int
) -> Floats:
    backend = native.load(weights, blocks, threads=threads, progress=lambda *_: None, formats=formats)
    hidden = [backend.forward([Segment(backend.new_state(blocks), 0, row.tolist(), None)])[0] for row in ids]
    return backend.logits(np.concatenate([rows[SCORED] for rows in hidden]))


def log_probabilities(logits: Floats) -> NDArray[np.float64]:
    shifted = np.maximum(logits.astype(np.float64) - logits.max(), -LOGIT_RANGE)
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def score(name: str, weight_bytes: int, logits: Floats, reference: Floats) -> Quality:
    pairs = zip(map(log_probabilities, reference), map(log_probabilities, logits), strict=True)
    divergences = np.array([(np.exp(exact) * (exact - other)).sum() for exact, other in pairs])
    return Quality(
        name,
        weight_bytes,
        divergence=float(divergences.mean()),
        divergence_error=float(divergences.std() / np.sqrt(len(divergences))),
        agreement=float(np.mean(logits.argmax(axis=1) == reference.argmax(axis=1))),
    )


def measure(model: str, *, contexts: int = 4, threads: int = 2) -> Iterator[Quality]:
    weights, blocks = open_weights(model)
    files = {f"llama.cpp {name}": gguf(model, name) for name in THEIRS}
    theirs = {name: llama_logits(file, contexts, threads) for name, file in files.items()}
    ids, _ = next(iter(theirs.values()))
    reference = kernel_logits(weights, blocks, native.Formats(), ids, threads)
    for name, (_, logits) in theirs.items():
        yield score(name, files[name].stat().st_size, logits, reference)
    for name, formats in OURS.items():
        size = native.footprint(weights.config, native.stored_dtype(weights, blocks), formats).weights(blocks)
        yield score(name, size, kernel_logits(weights, blocks, formats, ids, threads), reference)


def measure_files(model: str, kinds: Sequence[str], *, contexts: int, threads: int) -> Iterator[Quality]:
    for kind in kinds:
        file = gguf(model, kind)
        weights, blocks = open_weights(str(file))
        ids, theirs = llama_logits(file, contexts, threads)
        ours = kernel_logits(weights, blocks, native.Formats(), ids, threads)
        exact = kernel_logits(Widened(weights), blocks, native.Formats(cache_dtype="float32"), ids, threads)
        yield score(f"llama.cpp {kind}", file.stat().st_size, theirs, exact)
        yield score(f"peerd {kind}", native.footprint(weights.config, "float32").weights(blocks), ours, exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--contexts", type=int, default=4, help=f"of {CONTEXT} tokens each")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--gguf", nargs="+", metavar="KIND", help="as llama-quantize names them: Q4_K_M, Q6_K"
    )
    options = parser.parse_args()
    method = partial(measure_files, kinds=options.gguf) if options.gguf else measure
    if options.contexts < 2:
        parser.error("llama-perplexity needs at least 2 contexts")
    try:
        for model in options.models:
            print(f"{model}, {options.contexts * CONTEXT:,} tokens, against float32")
            print(f"{'':<22}{'MB':>7}{'KL divergence':>22}{'Top-1':>9}")
            for each in method(model, contexts=options.contexts, threads=options.threads):
                divergence = f"{each.divergence:.2e} ± {each.divergence_error:.0e}"
                print(f"{each.name:<22}{each.weight_bytes / 1e6:7.0f}{divergence:>22}{each.agreement:9.1%}")
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
