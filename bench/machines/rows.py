"""What the machines are asked to do. Round 0 is a short warm-up that samples."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import trio

from bench.machines.rig import Layout
from bench.speed.workloads import EDIT_TOKENS, edit_request
from bench.streams import Prompts, Trace, follow, joint_rate, request, sampling
from peerd.client import Swarm

PROMPT, CONTEXT, TOKENS, SESSIONS = 2000, 16, 48, 8
CHAT_TOKENS, CHAT_ROUND_TRIP = 80, 0.005
_WARM_UP_PROMPT, _WARM_UP_TOKENS = 400, 24
_QUESTIONS = (
    "Why do leaves change colour in autumn?",
    "I have a job interview tomorrow and I am nervous. How should I prepare?",
    "What is the difference between a process and a thread?",
    "Suggest how to spend a rainy weekend with two small children.",
)

Outcome = tuple[float, list[Trace]]  # tokens a second, and the answers


class Script(NamedTuple):
    """An edit as it went, for the simulator to act out."""

    prompt: list[int]
    answer: list[int]


def _prompts(index: int, count: int, length: int) -> list[list[int]]:
    """Each round has ids of its own, so it finds nothing cached."""
    prompts = Prompts(index, range(1000 + 100 * index, 1100 + 100 * index))
    return [prompts.cold(length) for _ in range(count)]


def _options(index: int, tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": tokens} if index else {"max_new_tokens": _WARM_UP_TOKENS, **sampling(1)}


async def _prompt(index: int, _: Layout, swarm: Swarm) -> Outcome:
    [prompt] = _prompts(index, 1, PROMPT if index else _WARM_UP_PROMPT)
    trace = await follow(swarm, prompt, request(8, **({} if index % 2 else sampling(index))))
    return len(prompt) / trace.first_token_seconds, [trace]


async def _sessions(index: int, _: Layout, swarm: Swarm) -> Outcome:
    traces = [Trace() for _ in range(SESSIONS)]
    async with trio.open_nursery() as nursery:
        for seed, prompt in enumerate(_prompts(index, SESSIONS, CONTEXT)):
            options = request(TOKENS, **(sampling(seed) if seed % 2 else {})) | _options(index, TOKENS)
            nursery.start_soon(follow, swarm, prompt, options, traces[seed])
    return joint_rate(traces), traces


async def _stream(index: int, _: Layout, swarm: Swarm) -> Outcome:
    trace = await follow(swarm, *_prompts(index, 1, CONTEXT), request(TOKENS) | _options(index, TOKENS))
    return trace.decode_rate, [trace]


async def _edit(index: int, _: Layout, swarm: Swarm) -> Outcome:
    options = edit_request(speculate=True, preface=f"Task {index}. ") | _options(index, EDIT_TOKENS)
    trace = await follow(swarm, None, options)
    return trace.decode_rate, [trace]


async def _chat(index: int, layout: Layout, swarm: Swarm) -> Outcome:
    lap, question = divmod(index, len(_QUESTIONS))
    messages = [{"role": "user", "content": "Hello! " * lap + _QUESTIONS[question]}]
    options = request(CHAT_TOKENS, speculate=layout != "one", messages=messages, ignore_eos=False)
    trace = await follow(swarm, None, options | _options(index, CHAT_TOKENS))
    return trace.decode_rate, [trace]


async def edit_script(swarm: Swarm) -> Script:
    """Of the first round, which the peer still has cached."""
    async with swarm.session(max_length=1024) as session:
        async with session.generate(**edit_request(speculate=True, preface="Task 1. ")) as stream:
            answer = [token.id async for token in stream]
        return Script(session.tokens[: -len(answer)], answer)


class Row(NamedTuple):
    title: str
    run: Callable[[int, Layout, Swarm], Awaitable[Outcome]]
    layouts: tuple[Layout, ...]  # the second is the one that is simulated
    target: float | None

    def workload(self, index: int, layout: Layout) -> Callable[[Swarm], Awaitable[Outcome]]:
        return partial(self.run, index, layout)


ROWS = {
    "prompt": Row("A 2,000-token prompt", _prompt, ("one", "even", "whole"), 1.85),
    "sessions": Row("Eight sessions", _sessions, ("one", "balanced", "whole"), 1.8),
    "edit": Row("One editing stream", _edit, ("one", "balanced"), 1.5),
    "stream": Row("One stream", _stream, ("one", "balanced"), None),
    "chat": Row("Chat with a draft, 5 ms apart", _chat, ("one", "even"), 1.4),
}
