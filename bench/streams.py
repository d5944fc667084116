"""Requests as the benchmarks make them, with the time of every token."""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import trio

from peerd.client import Route, Status, Swarm, Token

_PLAIN_IDS = range(1000, 30000)  # clear of special tokens, and within any usual vocabulary


class Prompts:
    """Random token ids. No two prompts share their first, so no peer holds any prefix of a new one."""

    def __init__(self, seed: int = 0, ids: range = _PLAIN_IDS) -> None:
        self._random = random.Random(seed)
        self._ids = ids
        self._first_ids = self._random.sample(ids, len(ids))

    def cold(self, length: int) -> list[int]:
        return [self._first_ids.pop(), *self._random.choices(self._ids, k=length - 1)]


def request(tokens: int, *, speculate: bool = False, **options: Any) -> dict[str, Any]:
    """The options of a request for exactly `tokens` tokens, greedy unless told otherwise."""
    return {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0, "speculate": speculate} | options


def sampling(seed: int) -> dict[str, Any]:
    return {"temperature": 0.8, "top_k": 40, "seed": seed}


@dataclass
class Trace:
    began: float = field(default_factory=time.perf_counter)
    ids: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    routes: list[Route] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.began

    @property
    def decode_rate(self) -> float:
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])

    def longest_pause(self, since: float) -> float:
        return max(later - earlier for earlier, later in itertools.pairwise(self.times) if later > since)


async def follow(
    swarm: Swarm,
    prompt: Sequence[int] | None,
    options: dict[str, Any],
    trace: Trace | None = None,
    on_token: Callable[[Trace], None] = lambda _: None,
) -> Trace:
    """Reads one answer to its end. Pass `trace` to watch it grow."""
    trace = trace or Trace()
    async with swarm.generate(prompt, **options) as stream:
        async for event in stream.events():
            if isinstance(event, Route):
                trace.routes.append(event)
            elif isinstance(event, Token):
                trace.times.append(time.perf_counter())
                trace.ids.append(event.id)
                on_token(trace)
    done = stream.result
    trace.text, trace.prompt_tokens, trace.cached_tokens = done.text, done.prompt_tokens, done.cached_tokens
    return trace


def joint_rate(traces: Sequence[Trace]) -> float:
    """Tokens a second in total, from the last stream's first token to the last token of all."""
    start, end = max(trace.times[0] for trace in traces), max(trace.times[-1] for trace in traces)
    return sum(moment > start for trace in traces for moment in trace.times) / (end - start)


def is_idle(status: Status, peers: int) -> bool:
    busy = any(peer.legs or peer.sessions or peer.cache_reserved_bytes for peer in status.peers)
    return len(status.peers) == peers and not busy


async def wait_until_idle(swarm: Swarm, peers: int, seconds: float = 30) -> Status:
    """The first status in which all `peers` answer and hold nothing, or the last one within `seconds`."""
    give_up = trio.current_time() + seconds
    while True:
        status = await swarm.status()
        if is_idle(status, peers) or trio.current_time() > give_up:
            return status
        await trio.sleep(0.1)
