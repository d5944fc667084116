"""What a warm spare saves and costs, on real processes: `python -m bench.spares`.

An entry and the holders of each half of the model share one core with this program. A spare holds the whole
model, on another core and another loopback address, so that it counts as another machine.

- Cost: sampled streams after the same long prompt, with the spare following and with it frozen and gone,
  in the order with, without, without, with. Each has a seed of its own, so the spare has all of it to
  compute. The figure compares the median rates.
- Pause: one leg is killed in a last stream, after the spare has caught up. The figure
  is the longest gap between tokens from then on. The tokens must equal those of an undisturbed stream.
"""

import argparse
import os
import signal
import statistics
import time
from collections.abc import Callable
from typing import Any

import trio

from bench.report import Conditions, duration, note, parser_for, positive, print_heading, print_table, verdict
from bench.streams import Prompts, Trace, follow, request
from bench.swarm import LocalSwarm, PeerProcess, local_swarm
from peerd.client import Swarm, connect
from peerd.protocol import limits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = ("--quantize", "int8", "--threads", "1")
LEGS = ("first", "last")
TARGET_PAUSE, TARGET_COST = 0.5, 0.05

_PATIENCE_SECONDS = 120
_LONGEST_WARMING = 1500  # tokens
_BEFORE_KILL = 3 * limits.SPARE_BATCH_TOKENS - 1  # so that the spare lacks nearly a whole batch
_AFTER_KILL = 16
_KILLED_SEED = 1000


def _sampled(tokens: int, seed: int) -> dict[str, Any]:
    return request(tokens, temperature=1.0, seed=seed)


class Trials:
    def __init__(self, local: LocalSwarm, swarm: Swarm, prompt: list[int], conditions: Conditions) -> None:
        self._local = local
        self._swarm = swarm
        self._prompt = prompt
        self._require = conditions.require
        self._spare: PeerProcess = local.peers[-1]

    async def stream(
        self, tokens: int, seed: int, on_token: Callable[[Trace], None] = lambda _: None
    ) -> Trace:
        trace = await follow(self._swarm, self._prompt, _sampled(tokens, seed), on_token=on_token)
        peers = [leg.peer for leg in trace.routes[0].legs]
        self._require(self._spare.id not in peers, "the stream began on the spare")
        return trace

    async def set_spare(self, *, present: bool) -> None:
        (self._spare.thaw if present else self._spare.freeze)()
        with trio.fail_after(_PATIENCE_SECONDS):
            while present != await self._spare_answers():  # noqa: ASYNC110 - another process
                await trio.sleep(0.2)
        await trio.sleep(0 if present else limits.DOUBT_SECONDS)

    async def _spare_answers(self) -> bool:
        return any(peer.id == self._spare.id for peer in (await self._swarm.status()).peers)

    async def warm(self) -> None:
        """Brings the spare back during a stream, which ends once it has caught up with both legs."""
        async with self._swarm.generate(self._prompt, **_sampled(_LONGEST_WARMING, 0)) as stream:
            await anext(stream)
            await self.set_spare(present=True)
            while await self._spares_caught_up() < 2:  # noqa: ASYNC110 - likewise
                await trio.sleep(0.5)

    async def _spares_caught_up(self) -> int:
        sessions = await self._swarm.sessions()
        if not sessions:
            raise RuntimeError("the stream ended before the spare had caught up")
        return sum(spare.cached >= len(self._prompt) for spare in sessions[0].spares)

    async def rates(self, rounds: int, tokens: int) -> dict[bool, list[float]]:
        rates: dict[bool, list[float]] = {True: [], False: []}
        was_present = True
        for seed, present in enumerate([True, False, False, True] * rounds, 1):
            if present != was_present:
                await self.set_spare(present=(was_present := present))
            before = self._spare.log.count("spare closed")
            rates[present].append((await self.stream(tokens, seed)).decode_rate)
            await trio.sleep(0.2)
            followed = self._spare.log.count("spare closed") - before
            self._require(followed >= 2 * present, "the spare did not follow both legs")
        return rates

    async def kill(self, leg: int, expected: Trace) -> float:
        struck = []

        def strike(trace: Trace) -> None:
            if len(trace.ids) == _BEFORE_KILL:
                self._local.peer(trace.routes[0].legs[leg].peer).process.send_signal(signal.SIGKILL)
                struck.append(time.perf_counter())

        trace = await self.stream(len(expected.ids), _KILLED_SEED, strike)
        new = trace.routes[-1].legs[leg]
        self._require(new.peer == self._spare.id, "the spare did not take over")
        self._require(trace.ids == expected.ids, f"tokens {trace.ids} differ from {expected.ids}")
        note(f"the spare held {new.cached:,} of {len(self._prompt) + _BEFORE_KILL:,} tokens")
        return trace.longest_pause(since=struck[0])


async def measure(
    local: LocalSwarm, options: argparse.Namespace, conditions: Conditions
) -> tuple[dict[bool, list[float]], float]:
    async with connect(local.invite) as swarm:
        trials = Trials(local, swarm, Prompts().cold(options.context), conditions)
        note("reading the prompt")
        await trials.set_spare(present=False)  # or it would hold this answer beforehand
        expected = await trials.stream(_BEFORE_KILL + _AFTER_KILL, _KILLED_SEED)
        note("warming the spare")
        await trials.warm()
        note("timing streams")
        rates = await trials.rates(options.rounds, options.tokens)
        return rates, await trials.kill(LEGS.index(options.leg), expected)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=positive, default=4000, help="tokens of prompt")
    parser.add_argument("--rounds", type=positive, default=2, help="of four streams each")
    parser.add_argument("--tokens", type=positive, default=128, help="of each timed stream")
    parser.add_argument("--leg", choices=LEGS, default="last", help="to kill")
    options = parser.parse_args()
    if options.context < limits.SPARE_TOKENS:
        parser.error(f"sessions get spares from {limits.SPARE_TOKENS} tokens on; raise --context")
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("the spare needs a core of its own, and this process may use only one")
    conditions = Conditions()
    with local_swarm(MODEL) as local:
        os.sched_setaffinity(0, cores[:1])  # which the peers inherit
        local.start("none", "0:15", "15:30", options=OPTIONS)
        os.sched_setaffinity(0, cores[-1:])
        spare = local.launch("0:30", *OPTIONS, "--listen", "127.0.0.2:0")
        os.sched_setaffinity(0, cores[:1])
        spare.wait_ready()
        rates, pause = trio.run(measure, local, options, conditions)

    followed, alone = (statistics.median(rates[present]) for present in (True, False))
    cost = 1 - followed / alone
    event = f"Pause after the {options.leg} leg is killed"
    rows = [[event, duration(pause), verdict("under 0.5 s", pause < TARGET_PAUSE)]]
    figure = f"{cost:.1%} ({followed:.1f} against {alone:.1f} tokens/s)"
    rows.append(["What the spare costs the stream", figure, verdict("under 5%", cost < TARGET_COST)])
    print_heading(f"{MODEL} in int8")
    print_table([f"At {options.context:,} tokens of context", "Measured", "Target"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
