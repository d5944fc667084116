"""What peerd is asked to do, timed at the client."""

import math
import time
from typing import Any

import trio

from bench.report import Conditions
from bench.streams import Prompts, Trace, follow, joint_rate, request, sampling
from peerd.client import Swarm

TOKENS = 32
CACHED_PREFIX, NEW_SUFFIX, LONG_PROMPT = 2000, 16, 4000
EDIT_TOKENS = 128
EDIT_TASK = """Correct the spelling mistakes in this text. Reply with the whole corrected text and no more.

The old lighthouse stood at the end of a narow road, two miles from the nearest village. Every evening the \
keeper climbed the stairs, cleaned the glass and lit the lamp, so that the fishing boats could find there \
way home. In winter the storms were often so strong that he could not leave the tower for sevral days. He \
passed the time by reading, mending his nets and writing long letters to his sister, who lived in the city \
and had never seen the sea. When the lamp was finaly replaced by an electric one, he moved to a small house \
near the harbour, but he still woke up every night to check that the light was burning. The children of the \
village loved to visit him, becuase he knew the name of every ship that had ever passed the coast."""


class Workloads:
    def __init__(self, conditions: Conditions) -> None:
        self._require = conditions.require
        self._prompts = Prompts()
        self._contexts: dict[int, list[int]] = {}

    def _context(self, length: int) -> list[int]:
        """The same in every round, so that only the first spends time on reading it."""
        if length not in self._contexts:
            self._contexts[length] = self._prompts.cold(length)
        return self._contexts[length]

    def _fresh_end(self, context: int) -> list[int]:
        """Without a new last token, peers would answer from the cached steps of the round before."""
        return self._context(context - 1) + self._prompts.cold(1)

    async def decode(self, swarm: Swarm, context: int, legs: int) -> float:
        trace = await follow(swarm, self._fresh_end(context), request(TOKENS + 1))
        self._require([len(route.legs) for route in trace.routes] == [legs], f"routes were {trace.routes}")
        return trace.decode_rate

    async def batch(self, swarm: Swarm, context: int, sessions: int) -> float:
        await follow(swarm, self._context(context - 1), request(1))
        traces = [Trace() for _ in range(sessions)]
        async with trio.open_nursery() as nursery:
            for trace in traces:
                nursery.start_soon(follow, swarm, self._fresh_end(context), request(TOKENS + 1), trace)
        return joint_rate(traces)

    async def _cold(self, swarm: Swarm, prompt: list[int]) -> float:
        trace = await follow(swarm, prompt, request(1))
        self._require(not any(leg.cached for leg in trace.routes[0].legs), "a cold prompt was partly cached")
        return trace.first_token_seconds

    async def prompt(self, swarm: Swarm, length: int) -> float:
        return length / await self._cold(swarm, self._prompts.cold(length))

    async def cached_share(self, swarm: Swarm) -> float:
        """The time to the first token with the prefix cached, as a share of the cold time."""
        prefix = self._prompts.cold(CACHED_PREFIX)
        cold = await self._cold(swarm, prefix + self._prompts.cold(NEW_SUFFIX))
        warm = await follow(swarm, prefix + self._prompts.cold(NEW_SUFFIX), request(1))
        self._require(warm.cached_tokens == CACHED_PREFIX, f"{warm.cached_tokens} tokens were cached")
        return warm.first_token_seconds / cold

    async def longest_pause(self, swarm: Swarm) -> float:
        watched, read_at = Trace(), math.inf

        async def read_long_prompt() -> None:
            nonlocal read_at
            await self._cold(swarm, self._prompts.cold(LONG_PROMPT))
            read_at = time.perf_counter()

        async with (
            swarm.generate(self._prompts.cold(NEW_SUFFIX), **request(LONG_PROMPT)) as stream,
            trio.open_nursery() as nursery,
        ):
            async for _ in stream:
                watched.times.append(time.perf_counter())
                if len(watched.times) == 1:
                    nursery.start_soon(read_long_prompt)
                if watched.times[-1] > read_at:
                    break
        self._require(watched.times[-1] > read_at, "the watched stream ended before the prompt was read")
        return watched.longest_pause(since=watched.times[0])


async def witness(swarm: Swarm) -> list[list[int]]:
    """The answers of a batch, greedy and sampled, which no split may change."""
    prompts, traces = Prompts(seed=1), [Trace() for _ in range(4)]
    async with trio.open_nursery() as nursery:
        for seed, trace in enumerate(traces):
            options = request(12, **(sampling(seed) if seed else {}))
            nursery.start_soon(follow, swarm, prompts.cold(8), options, trace)
    return [trace.ids for trace in traces]


def edit_request(*, speculate: bool, preface: str = "") -> dict[str, Any]:
    """Ends where the model ends its answer: text beyond that would repeat itself, and flatter guessing."""
    messages = [{"role": "user", "content": preface + EDIT_TASK}]
    return request(EDIT_TOKENS, speculate=speculate, messages=messages, ignore_eos=False)


async def edit(swarm: Swarm, *, speculate: bool) -> Trace:
    return await follow(swarm, None, edit_request(speculate=speculate))
