"""The native kernel alone, against the memory bandwidth of the same run: `python -m bench.kernel`."""

import argparse
import contextlib
import ctypes
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np

from peerd.engine import native
from peerd.engine.backend import Backend, Segment, SequenceState
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from peerd.protocol.placing.sharing import bytes_read
from peerd.protocol.weight_formats import WEIGHT_FORMATS, CacheDtype

MODEL = "HuggingFaceTB/SmolLM2-360M"
CHUNK = 128
SHORT_CONTEXT, LONG_CONTEXT, PROMPT, SESSIONS = 128, 2048, 512, 8
DECODE_STEPS = 16

# Shares no code with the kernel, and is compiled for this very processor.
READER = """
/* As wide as a register: the compiler would keep a wider one in memory. */
typedef unsigned long Register __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
typedef Register Line[64 / sizeof(Register)];

unsigned long read_streams(const Line* lines, long count, long streams, long ahead) {
  Register sum = {0};
  const long length = (count / streams - 1) | 1;  /* odd, so that streams fall in different cache sets */
  for (long i = 0; i < length; ++i) {
    for (long stream = 0; stream < streams; ++stream) {
      if (ahead) __builtin_prefetch(lines + stream * length + i + ahead, 0, 2);
      for (int part = 0; part < 64 / sizeof sum; ++part) sum ^= lines[stream * length + i][part];
    }
  }
  unsigned long all = 0;
  for (int lane = 0; lane < sizeof sum / sizeof all; ++lane) all ^= sum[lane];
  return all;
}
"""


@dataclass(frozen=True)
class Figures:
    """Medians over the rounds. Speeds are tokens a second, in total, and include the output head."""

    processor: str
    variant: str
    precision: str
    load_seconds: float
    decode: float
    decode_long: float
    batch: float
    prefill: float
    bandwidth: float  # bytes a second
    bandwidth_share: float  # counts the weights alone, not the cache


def processor_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    name = facts.get("model name", platform.machine())
    # Virtual machines often hide the model's number.
    return f"{name} (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else name


@contextlib.contextmanager
def bandwidth_meter(size: int, threads: int) -> Iterator[Callable[[], float]]:
    """Gives a function that reads `size` bytes in several patterns, and returns the best bytes a second."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        library = f"{folder}/reader.so"
        target = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        flags = ["-O3", target, "-shared", "-fPIC", "-xc", "-", "-o", library]
        subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags], input=READER.encode(), check=True)
        read = ctypes.CDLL(library).read_streams
        read.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_long]
        lines = size // threads // 64
        parts = [np.ones((lines + 1) * 64, np.uint8) for _ in range(threads)]
        starts = [part.ctypes.data + -part.ctypes.data % 64 for part in parts]

        def speed(streams: int, ahead: int) -> float:
            began = time.perf_counter()
            list(pool.map(lambda start: read(start, lines, streams, ahead), starts))
            return threads * lines * 64 / (time.perf_counter() - began)

        yield lambda: max(speed(streams, ahead) for streams in (1, 2, 4, 8, 16) for ahead in (0, 16, 64))


def load_whole(model: str, threads: int, quantize: str) -> Backend:
    checkpoint = open_checkpoint(model, progress=lambda *_: None)
    weights, blocks = checkpoint.weights(lambda *_: None), Blocks(0, checkpoint.info.blocks)
    formats = native.Formats(quantize, "auto")
    return native.load(weights, blocks, threads=threads, progress=lambda *_: None, formats=formats)


def prefill(backend: Backend, tokens: int) -> SequenceState:
    state = backend.new_state(backend.info.blocks)
    for position in range(0, tokens, CHUNK):
        ids = [index % 256 for index in range(position, min(position + CHUNK, tokens))]
        [hidden] = backend.forward([Segment(state, position, ids, None)])
    backend.logits(hidden[-1:])
    return state


def prefill_speed(backend: Backend, tokens: int) -> float:
    began = time.perf_counter()
    prefill(backend, tokens)
    return tokens / (time.perf_counter() - began)


def decode_speed(backend: Backend, prompt: SequenceState, context: int, sessions: int = 1) -> float:
    """Decodes greedily, each session from its own copy of the first `context` positions of `prompt`."""
    states = [backend.new_state(backend.info.blocks) for _ in range(sessions)]
    for state in states:
        backend.copy_prefix(prompt, state, context)
    ids = list(range(sessions))
    began = time.perf_counter()
    for position in range(context, context + DECODE_STEPS):
        batch = [Segment(state, position, [token], None) for state, token in zip(states, ids, strict=True)]
        ids = backend.logits(np.concatenate(backend.forward(batch))).argmax(axis=1).tolist()
    return sessions * DECODE_STEPS / (time.perf_counter() - began)


def measure(
    model: str = MODEL,
    *,
    threads: int = 2,
    variant: str | None = None,
    rounds: int = 5,
    quantize: str = "none",
    cache_dtype: CacheDtype = "auto",
) -> Figures:
    formats = native.Formats(quantize, cache_dtype)
    checkpoint = open_checkpoint(model, progress=lambda *_: None)
    weights, blocks = checkpoint.weights(lambda *_: None), Blocks(0, checkpoint.info.blocks)
    began = time.perf_counter()
    backend = native.load(
        weights, blocks, threads=threads, progress=lambda *_: None, variant=variant, formats=formats
    )
    load_seconds = time.perf_counter() - began
    token_bytes = bytes_read(footprint(checkpoint, EngineOptions(threads, quantize=quantize)))

    prompt = prefill(backend, LONG_CONTEXT)
    # Bandwidth drifts, so each round measures it just before it decodes.
    with bandwidth_meter(token_bytes, threads) as bandwidth:
        samples = [
            (
                bandwidth(),
                decode_speed(backend, prompt, SHORT_CONTEXT),
                decode_speed(backend, prompt, LONG_CONTEXT),
                decode_speed(backend, prompt, SHORT_CONTEXT, SESSIONS),
                prefill_speed(backend, PROMPT),
            )
            for _ in range(rounds)
        ]
    ceiling, decode, decode_long, batch, reading = map(statistics.median, zip(*samples, strict=True))
    return Figures(
        processor=processor_name(),
        variant=variant or native.variants()[0],
        precision=backend.info.precision,
        load_seconds=load_seconds,
        decode=decode,
        decode_long=decode_long,
        batch=batch,
        prefill=reading,
        bandwidth=ceiling,
        bandwidth_share=statistics.median(speed * token_bytes / limit for limit, speed, *_ in samples),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--variant", choices=native.variants())
    parser.add_argument("--quantize", choices=list(WEIGHT_FORMATS), default="none")
    parser.add_argument("--cache-dtype", choices=get_args(CacheDtype), default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        figures = measure(**vars(options))
    except SetupError as error:
        sys.exit(str(error))
    print(f"{options.model} on {figures.processor}, {figures.variant}, {options.threads} threads")
    print(figures.precision)
    for label, value, unit in [
        ("Load", figures.load_seconds, "s"),
        ("Decode", figures.decode, "tokens/s"),
        (f"Decode at {LONG_CONTEXT:,}", figures.decode_long, "tokens/s"),
        (f"Batch of {SESSIONS}", figures.batch, "tokens/s"),
        (f"Prefill of {PROMPT}", figures.prefill, "tokens/s"),
        ("Memory bandwidth", figures.bandwidth / 1e9, "GB/s"),
        ("Decode's share of it", figures.bandwidth_share * 100, "%"),
    ]:
        print(f"{label:<22}{value:8.1f} {unit}")


if __name__ == "__main__":
    main()
