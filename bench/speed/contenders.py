"""Starts the contenders that stay loaded between rounds: swarms of peerd, and transformers."""

import functools
import itertools
import multiprocessing
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import trio

from bench.proxy import HOST, delaying_proxy, free_port
from bench.speed.results import Q4_K_M_BITS
from bench.streams import Prompts, Trace
from bench.swarm import local_swarm
from peerd.client import Swarm, connect
from peerd.engine import native
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.files.gguf.storage import is_gguf
from peerd.protocol.placing.sharing import bytes_read

Result = TypeVar("Result")


def in_turns(contenders: Sequence[Result], rounds: int) -> Iterator[tuple[int, Result]]:
    """Every other round runs backwards, so that no contender always follows the same one."""
    for index in range(rounds):
        for contender in reversed(contenders) if index % 2 else contenders:
            yield index, contender


def even_spans(blocks: int, peers: int) -> list[str]:
    bounds = [blocks * index // peers for index in range(peers + 1)]
    return [f"{start}:{end}" for start, end in itertools.pairwise(bounds)]


def model_spans(model: str, peers: int) -> list[str]:
    return even_spans(open_checkpoint(model, progress=lambda *_: None).info.blocks, peers)


def weights_per_token(model: str) -> int:
    """Of the experts only the chosen count, and the embeddings only when they are also the output head.

    Zero for a GGUF model that only llama.cpp runs.
    """
    config = open_checkpoint(model, progress=lambda *_: None).config
    if is_gguf(config) and native.declines_gguf(config):
        return 0
    bits = Q4_K_M_BITS if is_gguf(config) else 32
    return int(bytes_read(native.footprint(config, "float32")) * 8 / bits)


@contextmanager
def peerd_swarm(
    model: str, quantize: str, peers: int, threads: int, round_trip: float = 0, engine: Sequence[str] = ()
) -> Iterator[str]:
    """Gives the invite. With a round trip, the entry is a further peer, and each hides behind a proxy.

    `engine` is more options for the peers that hold blocks.
    """
    options = ["--threads", str(threads), *(["--quantize", quantize] if quantize != "none" else [])]
    with ExitStack() as proxies, local_swarm(model) as local:
        for span in ["none"] * bool(round_trip) + model_spans(model, peers):
            addresses = []
            if round_trip:
                proxy = proxies.enter_context(delaying_proxy(port := free_port(), round_trip))
                addresses = ["--listen", f"{HOST}:{port}", "--announce", f"{HOST}:{proxy.port}"]
            peer = local.launch(span, *options, *addresses, *(engine if span != "none" else ()))
            if len(local.peers) == 1:
                peer.wait_ready()
        for peer in local.peers[1:]:
            peer.wait_ready()
        yield local.invite


def on_swarm(invite: str, workload: Callable[[Swarm], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        async with connect(invite) as swarm:
            return await workload(swarm)

    return trio.run(run)


@functools.cache
def _load_transformers(model: str, threads: int) -> Any:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def _generate(model: str, threads: int, context: int, tokens: int) -> float:
    import torch

    trace = Trace()

    def stamp(ids: torch.Tensor, _scores: object, **_: object) -> torch.Tensor:
        trace.times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool)

    _load_transformers(model, threads).generate(
        torch.tensor([Prompts().cold(context)]),
        do_sample=False,
        min_new_tokens=tokens + 1,
        max_new_tokens=tokens + 1,
        stopping_criteria=[stamp],
    )
    return trace.decode_rate


@contextmanager
def transformers_decoder(
    model: str, threads: int, context: int, tokens: int
) -> Iterator[Callable[[], float]]:
    """fp32 `generate` in a process of its own, timed from its first token to its last."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_generate, model, threads, 8, 2).result()
        yield lambda: process.submit(_generate, model, threads, context, tokens).result()
