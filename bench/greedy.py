"""What one greedy request costs its peer and the other clients: `python -m bench.greedy`.

One peer holds the whole model and serves HTTP. Its memory and processor time include its child processes.

The time per token is taken in this process, which holds a peer and its client, on a tiny random model so that
little hides Python's share. It is the process's processor time less that inside the kernel's forward pass,
whose attention must grow with the context. The two lengths take turns, with penalties, a stop string and
guessing all on. The long context's attention also pushes Python out of the processor's caches, as a real
model's weights do at any length. So it is taken twice: as it is, and with 8 MB read after every pass.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import numpy as np
import psutil
import trio

from bench.recovery import MODEL
from bench.report import Conditions, duration, note, parser_for, positive, print_heading, print_table, verdict
from bench.swarm import local_swarm
from peerd.client import Swarm, connect
from peerd.daemon import run_peer
from peerd.engine.native import extension
from peerd.protocol import limits
from tests.models import TINY_VOCABULARY, save_tiny_llama

Json = dict[str, Any]
Row = list[str]

_CHAT = "/v1/chat/completions"
_HELLO = {"messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": 8}
_SHORT, _LONG = 100, 8000
_TIMED_TOKENS = 64
_SWEEPS = {"as it is": 0, "with caches swept": 8_000_000}
_OPTIONS: Json = {
    "temperature": 1.0,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "stop": "never written",
    "ignore_eos": True,
}


def costly_schema(patterns: int) -> Json:
    """The compiler proves each pair of patterns disjoint."""
    properties = {f"^p{n}_.*$": {"type": "integer"} for n in range(patterns)}
    return {"type": "object", "patternProperties": properties}


def with_schema(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def many_messages(count: int) -> list[Json]:
    return [{"role": ("assistant", "user")[n % 2], "content": f"This is message {n}."} for n in range(count)]


def processor_seconds(peer: psutil.Process) -> float:
    """A child that has ended is counted in its parent's times."""
    seconds = sum(peer.cpu_times()[:4])
    for child in peer.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return float(seconds)


def resident_bytes(peer: psutil.Process) -> int:
    size = 0
    for process in (peer, *peer.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            size += process.memory_info().rss
    return size


class Trials:
    def __init__(self, http: httpx.AsyncClient, peer: psutil.Process, conditions: Conditions) -> None:
        self._http = http
        self._peer = peer
        self._conditions = conditions

    async def _post(self, path: str, body: Json, status: int, words: str) -> float:
        began = time.perf_counter()
        reply = await self._http.post(path, json=body)
        expected = reply.status_code == status and words in reply.text
        self._conditions.require(expected, f"expected {status} with {words!r}, and got {reply.text[:200]}")
        return time.perf_counter() - began

    async def warm_up(self) -> None:
        await self._post(_CHAT, _HELLO, 200, "choices")

    async def huge_prompt(self) -> list[Row]:
        levels = [resident_bytes(self._peer)]

        async def watch() -> None:
            while True:
                await trio.sleep(0.01)
                levels.append(resident_bytes(self._peer))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            body = {"prompt": "The quick brown fox. " * 50_000, "n": limits.HTTP_CHOICES}
            took = await self._post("/v1/completions", body, 400, "context_length_exceeded")
            await trio.sleep(3)  # work might go on after the refusal
            nursery.cancel_scope.cancel()
        grown = (max(levels) - levels[0]) / 1e6
        return [
            ["A 1 MB prompt with `n=32`: refused in", duration(took), verdict("Under 2 s", took < 2)],
            ["… the peer grows by at most", f"{grown:.0f} MB", verdict("Under 300 MB", grown < 300)],
        ]

    async def long_chat(self) -> list[Row]:
        times: list[float] = []

        async def listen(task_status: trio.TaskStatus[None]) -> None:
            body = _HELLO | {"max_tokens": 4000, "ignore_eos": True, "stream": True}
            async with self._http.stream("POST", _CHAT, json=body) as reply:
                async for line in reply.aiter_lines():
                    if line.startswith("data: {"):
                        times.append(time.perf_counter())
                        if len(times) == 8:
                            task_status.started()
            self._conditions.require(False, "the other stream ended early")

        async with trio.open_nursery() as nursery:
            await nursery.start(listen)
            first = len(times) - 1
            body = {"messages": many_messages(limits.CHAT_MESSAGES), "n": limits.HTTP_CHOICES}
            await self._post(_CHAT, body, 400, "context_length_exceeded")
            await trio.sleep(3)
            nursery.cancel_scope.cancel()
        pause = max(later - earlier for earlier, later in pairwise([*times[first:], time.perf_counter()]))
        subject = "4,096 messages with `n=32`: another stream's longest pause"
        return [[subject, duration(pause), verdict("Under 1 s", pause < 1)]]

    async def costly_schema(self) -> list[Row]:
        await self._post(_CHAT, _HELLO | with_schema({"type": "null"}), 200, "null")  # indexes the vocabulary
        refusals: list[float] = []

        async def be_refused() -> None:
            body = _HELLO | with_schema(costly_schema(500))
            refusals.append(await self._post(_CHAT, body, 400, "too long to compile"))
            await trio.sleep(3)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(be_refused)
            await trio.sleep(0.2)
            self._conditions.require(not refusals, "the costly schema was refused before the small one came")
            small = await self._post(_CHAT, _HELLO | with_schema({"const": "small"}), 200, "small")
        before = processor_seconds(self._peer)
        await trio.sleep(2)
        share = (processor_seconds(self._peer) - before) / 2
        return [
            ["A schema of 500 `patternProperties`: refused in", duration(refusals[0]), ""],
            ["… a small schema meanwhile: served in", duration(small), verdict("Under 2 s", small < 2)],
            ["… processor in use 3 s after the refusal", f"{share:.0%}", verdict("Under 5%", share < 0.05)],
        ]


async def greedy_requests(url: str, peer: psutil.Process, conditions: Conditions) -> list[Row]:
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        trials = Trials(http, peer, conditions)
        await trials.warm_up()
        return [*await trials.huge_prompt(), *await trials.long_chat(), *await trials.costly_schema()]


class PythonClock:
    def __init__(self) -> None:
        self._in_kernel = 0.0

    def now(self) -> float:
        return time.process_time() - self._in_kernel

    @contextmanager
    def leaving_out_the_kernel(self, swept_bytes: int) -> Iterator[None]:
        forward, weights = extension.kernel.forward, np.ones(swept_bytes // 8)

        def timed(*arguments: Any) -> None:
            began = time.thread_time()
            forward(*arguments)
            weights.sum()
            self._in_kernel += time.thread_time() - began

        with patch.object(extension.kernel, "forward", timed):
            yield


async def seconds_per_token(swarm: Swarm, prompt: list[int], seed: int, clock: PythonClock) -> float:
    """From the first token on, and stopping short of the last, so that no opening or closing is counted."""
    async with swarm.generate(prompt, max_new_tokens=_TIMED_TOKENS + 16, seed=seed, **_OPTIONS) as stream:
        times = [clock.now() async for _ in stream]
    return (times[_TIMED_TOKENS] - times[0]) / _TIMED_TOKENS


async def compare_lengths(swarm: Swarm, rounds: int, manner: str) -> Row:
    prompts = {n: random.Random(n).choices(range(2, TINY_VOCABULARY), k=n) for n in (_SHORT, _LONG)}
    costs: dict[int, list[float]] = {length: [] for length in prompts}
    clock = PythonClock()
    with clock.leaving_out_the_kernel(_SWEEPS[manner]):
        for number in range(rounds):
            for length in sorted(prompts, reverse=bool(number % 2)):
                costs[length].append(await seconds_per_token(swarm, prompts[length], number, clock))
    growth = statistics.median(long / short for short, long in zip(*costs.values(), strict=True)) - 1
    medians = " and ".join(duration(statistics.median(each)) for each in costs.values())
    subject = f"Python's time per token at {_SHORT} and {_LONG:,} tokens, {manner}"
    return [subject, f"{medians}; round by round {growth:+.1%}", verdict("Within 10%", growth < 0.1)]


async def time_per_token(folder: Path, rounds: int) -> list[Row]:
    model = save_tiny_llama(folder, blocks=1, num_attention_heads=4, max_position_embeddings=2 * _LONG)
    async with (
        run_peer(model, state_dir=folder / "state", blocks="0:1", listen="127.0.0.1:0", threads=1) as peer,
        connect(peer.invite) as swarm,
    ):
        return [await compare_lengths(swarm, rounds, manner) for manner in _SWEEPS]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=positive, default=100)
    options, conditions = parser.parse_args(), Conditions()
    print_heading(f"{MODEL} on one peer")
    with local_swarm(MODEL) as local:
        [peer] = local.start("0:30", options=("--http", "127.0.0.1:0"))
        note("greedy requests")
        url = peer.url
        rows = trio.run(greedy_requests, url, psutil.Process(peer.process.pid), conditions)
    note("time per token")
    with tempfile.TemporaryDirectory(prefix="peerd-") as folder:
        rows += trio.run(time_per_token, Path(folder), options.rounds)
    print_table(["Measure", "Result", "Target"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
