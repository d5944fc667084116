"""The gateway's speed beside the Python client's, and a crowd at its door: `python -m bench.gateway`.

Two peers hold half of the model each. Both clients enter at a third, which holds no blocks, so that no
attention cache hides in its memory. They take turns at the same streamed chat, timed from the request to its
end, and their answers must be equal. Then 200 clients ask at once, in several waves, and each must get a
whole answer or a 429. Python keeps much of the heap that the first wave needs, so the memory after that wave
is the level to which later ones should return.
"""

import json
import statistics
import time
from collections import Counter
from typing import Any

import httpx
import psutil
import trio

from bench.recovery import MODEL
from bench.report import Conditions, duration, note, parser_for, positive, print_heading, print_table, verdict
from bench.streams import is_idle, wait_until_idle
from bench.swarm import LocalSwarm, local_swarm
from peerd.client import Swarm, connect

_STORY = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
_SAMPLING = {"temperature": 0.8, "seed": 1, "ignore_eos": True}
_CROWD_TOKENS = 8
_SPEED_SHARE = 0.95
_GROWTH_SHARE = 0.05


async def through_python(swarm: Swarm, tokens: int) -> str:
    async with swarm.generate(messages=_STORY, token_ceiling=tokens, **_SAMPLING) as stream:
        return "".join([token.text async for token in stream])


async def through_gateway(http: httpx.AsyncClient, tokens: int, messages: Any = _STORY) -> str:
    """Raises `httpx.HTTPError` unless a whole answer comes."""
    body = {"messages": messages, "max_tokens": tokens, "stream": True} | _SAMPLING
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        chunks = [json.loads(line[6:]) async for line in response.aiter_lines() if line.startswith("data: {")]
    if "error" in chunks[-1] or not chunks[-1]["choices"][0]["finish_reason"]:
        raise httpx.HTTPError(f"the stream ended in {chunks[-1]}")
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


async def compare(
    swarm: Swarm, http: httpx.AsyncClient, rounds: int, tokens: int, conditions: Conditions
) -> None:
    clients = {"Python client": (through_python, swarm), "Gateway": (through_gateway, http)}
    rates: dict[str, list[float]] = {name: [] for name in clients}
    expected = await through_python(swarm, tokens)
    await through_gateway(http, 1)
    for number in range(rounds):
        note(f"round {number + 1} of {rounds}")
        for name in sorted(clients, reverse=bool(number % 2)):
            ask, client = clients[name]
            began = time.perf_counter()
            answer = await ask(client, tokens)
            rates[name].append(tokens / (time.perf_counter() - began))
            conditions.require(answer == expected, f"{name} gave another answer")
    share = statistics.median(ours / theirs for theirs, ours in zip(*rates.values(), strict=True))
    rows = [
        [name, f"{statistics.median(each):.1f}", f"{min(each):.1f} to {max(each):.1f}"]
        for name, each in rates.items()
    ]
    print_table(["Client", "Tokens/s, median", "Range"], rows)
    print(f"\nRound by round, the gateway has a median {share:.1%} of the Python client's speed. ", end="")
    print(verdict(f"{_SPEED_SHARE:.0%}", share >= _SPEED_SHARE))


async def wave(http: httpx.AsyncClient, clients: int, number: int) -> Counter[str]:
    endings: Counter[str] = Counter()

    async def ask(client: int) -> None:
        question = [{"role": "user", "content": f"What is {client} plus {number}?"}]
        try:
            await through_gateway(http, _CROWD_TOKENS, question)
            endings["answered"] += 1
        except httpx.HTTPStatusError as error:
            endings[str(error.response.status_code)] += 1
        except httpx.HTTPError as error:
            endings[repr(error)] += 1

    async with trio.open_nursery() as nursery:
        for client in range(clients):
            nursery.start_soon(ask, client)
    return endings


async def crowd(
    local: LocalSwarm, swarm: Swarm, http: httpx.AsyncClient, clients: int, waves: int, conditions: Conditions
) -> None:
    entry = psutil.Process(local.peers[0].process.pid)
    levels = [entry.memory_info().rss / 2**20]
    rows = [["Before", "", "", "", f"{levels[0]:.0f} MiB"]]
    for number in range(1, waves + 1):
        note(f"wave {number} of {waves}")
        began = time.perf_counter()
        endings = await wave(http, clients, number)
        took = duration(time.perf_counter() - began)
        conditions.require(endings.keys() <= {"answered", "429"}, f"wave {number} ended in {dict(endings)}")
        status = await wait_until_idle(swarm, len(local.peers))
        conditions.require(is_idle(status, len(local.peers)), f"wave {number} left sessions behind")
        levels.append(entry.memory_info().rss / 2**20)
        rows.append([f"Wave {number}", endings["answered"], endings["429"], took, f"{levels[-1]:.0f} MiB"])
    print_table([f"{clients} clients at once", "Answered", "429", "Time", "The entry's memory after"], rows)
    growth = levels[-1] / levels[1] - 1
    print(f"\nFrom the first wave to the last, memory changed by {growth:+.1%}. ", end="")
    print(verdict(f"Under {_GROWTH_SHARE:.0%}", growth < _GROWTH_SHARE))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=positive, default=10)
    parser.add_argument("--tokens", type=positive, default=128)
    parser.add_argument("--clients", type=positive, default=200)
    parser.add_argument("--waves", type=positive, default=3)
    options, conditions = parser.parse_args(), Conditions()

    async def measure(local: LocalSwarm, url: str) -> None:
        unlimited = httpx.Limits(max_connections=None)
        async with (
            connect(local.invite) as swarm,
            httpx.AsyncClient(base_url=url, timeout=None, limits=unlimited, trust_env=False) as http,
        ):
            await compare(swarm, http, options.rounds, options.tokens, conditions)
            await crowd(local, swarm, http, options.clients, options.waves, conditions)

    with local_swarm(MODEL) as local:
        [entry] = local.start("none", options=("--http", "127.0.0.1:0"))
        local.start("0:15", "15:30")
        print_heading(f"{MODEL} on an entry and two peers, {options.tokens} tokens an answer")
        trio.run(measure, local, entry.url)
    conditions.exit()


if __name__ == "__main__":
    main()
