"""The rows on any number of machines: the real actors on a virtual clock, with measured costs."""

from typing import Any, NamedTuple
from unittest import mock

import msgspec
import trio

from bench.machines.costs import Costs
from bench.machines.rig import Link, spans_of
from bench.machines.rows import CONTEXT, PROMPT, ROWS, SESSIONS, TOKENS, Script
from bench.streams import Prompts, Trace, joint_rate
from tests.simulation import fake_model
from tests.simulation import swarm as simulation
from tests.simulation.virtual_time import run_seeded

SIMULATED = ("prompt", "sessions", "edit", "stream")
_VOCABULARY, _CACHE_TOKENS = 2**18, 8192
_SETTLING_SECONDS = 15  # for speeds and round trips to reach the entry


class Setting(NamedTuple):
    costs: Costs
    turn_seconds: float  # of a machine, outside the kernel
    link: Link
    script: Script


class PricedEngine(fake_model.FakeEngine):
    """Counts in `computed` the seconds that its work would have taken."""

    def __init__(self, blocks: Any, *, setting: Setting, **options: Any) -> None:
        super().__init__(blocks, **options)
        self._setting = setting

    def run(self, batch: Any) -> Any:
        steps = [(work.position, len(work.tokens) - work.position) for work in batch]
        blocks = max(work.cache.blocks.count for work in batch)
        seconds = self._setting.costs.turn(steps, blocks, sum(work.samples for work in batch))
        spent, outcomes = self.computed, super().run(batch)
        self.computed = spent + seconds + self._setting.turn_seconds
        return outcomes


def simulate(name: str, machines: int, setting: Setting) -> float:
    """Tokens a second."""
    prompt, answer = ([token + fake_model.WORDS.start for token in ids] for ids in setting.script)
    script = prompt + answer

    def sample(output: int, tokens: list[int], _seed: int) -> int:
        scripted = len(tokens) < len(script) and tokens[:CONTEXT] == script[:CONTEXT]
        return script[len(tokens)] if scripted else 1000 + output % 1000

    async def main() -> float:
        async with simulation.open_swarm() as swarm:
            client, prompts = await _assemble(swarm, name, machines, setting), Prompts()
            await _ask(client, [prompts.cold(PROMPT // 5)], TOKENS // 6)
            await trio.sleep(_SETTLING_SECONDS)
            if name == "prompt":
                return PROMPT / (await _ask(client, [prompts.cold(PROMPT)], 1))[0].first_token_seconds
            if name == "edit":
                return (await _ask(client, [prompt], len(answer), speculate=True))[0].decode_rate
            sessions = SESSIONS if name == "sessions" else 1
            return joint_rate(await _ask(client, [prompts.cold(CONTEXT) for _ in range(sessions)], TOKENS))

    blocks = setting.costs.blocks
    model = msgspec.structs.replace(fake_model.MODEL, blocks=blocks, vocabulary=_VOCABULARY)
    with (
        mock.patch.multiple(fake_model, sample=sample, PIECES=[b"a"] * _VOCABULARY),
        mock.patch.object(simulation, "MODEL", model),
    ):
        return float(run_seeded(0, main))


async def _assemble(swarm: Any, name: str, machines: int, setting: Setting) -> Any:
    costs, link = setting.costs, setting.link
    options = {"kind": PricedEngine, "setting": setting, "seconds": 1, "width": costs.width}
    for span in spans_of(ROWS[name].layouts[1], machines, costs.blocks, costs.head_blocks):
        peer = await swarm.add_peer(tuple(map(int, span.split(":"))), tokens=_CACHE_TOKENS, **options)
        swarm.internet.delays[peer.name] = link.round_trip / 4  # at each end, each way
        swarm.internet.rates[peer.name] = link.bytes_per_second
    return await swarm.add_client()


async def _ask(client: Any, prompts: list[list[int]], tokens: int, **options: Any) -> list[Trace]:
    requests = [client.generate(prompt, max_new_tokens=tokens, **options) for prompt in prompts]
    for request in requests:
        if (await request.end()).code != "done":
            raise RuntimeError(f"a simulated request ended in {request.ending}")
    return [Trace(request.started, request.ids, request.times) for request in requests]
