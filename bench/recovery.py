"""How long failures and endings take, on real processes: `python -m bench.recovery`.

The client enters at a peer without blocks. Each half of the model has two holders.

- Kill and freeze: a sampled stream on a prompt that no peer has seen loses its first or last leg, in
  turn, after 8 tokens. The figure is the longest gap between tokens from then on. The replacement must
  report nothing cached, and the tokens must equal those of a separate, undisturbed swarm.
- Cancel: from the call, in a running stream, to the ending in which every leg has confirmed.
- Frozen client: a client process gets SIGSTOP in a running stream. The figure ends with the first
  status, polled ten times a second, that shows no session, leg or reserved byte.
- Bad request: a prompt with an id beyond the vocabulary, or one that asks for too many tokens, in turn.
  Only the entry can know either, so the figure includes the trip there.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections import defaultdict
from multiprocessing.connection import Connection

import trio

from bench.report import Conditions, duration, note, parser_for, positive, print_heading, print_table, verdict
from bench.streams import Prompts, Trace, follow, is_idle, request, wait_until_idle
from bench.swarm import LocalSwarm, local_swarm
from peerd.client import Cancelled, InvalidRequest, Swarm, TooLong, connect

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPANS = ("none", "0:15", "15:30", "0:15", "15:30")
TARGET_CONTEXT = 200
KILL = "Pause after a peer is killed"
FREEZE = "Pause after a peer freezes"
CANCEL = "Cancel until every leg has confirmed"
FROZEN_CLIENT = "A frozen client's cache is freed"
REFUSAL = "A bad request is refused"
TARGETS = {KILL: 1.0, FREEZE: 4.0, CANCEL: 0.1, FROZEN_CLIENT: 10.0, REFUSAL: 0.05}

_TOKENS_BEFORE, _TOKENS = 8, 40
_ENDLESS = 5000  # more than a stream gives before it is ended
_QUICK_REPEATS = 4


def _read_until_frozen(invite: str, prompt: list[int], parent: Connection) -> None:
    def tell(trace: Trace) -> None:
        if len(trace.ids) == _TOKENS_BEFORE:
            parent.send(trace.routes[0].session)

    async def read() -> None:
        async with connect(invite) as swarm:
            await follow(swarm, prompt, request(_ENDLESS), on_token=tell)

    trio.run(read)


class Trials:
    def __init__(self, local: LocalSwarm, swarm: Swarm, undisturbed: Swarm, conditions: Conditions) -> None:
        self._local = local
        self._swarm = swarm
        self._undisturbed = undisturbed
        self._require = conditions.require

    async def settle(self) -> None:
        status = await wait_until_idle(self._swarm, len(SPANS))
        self._require(is_idle(status, len(SPANS)), f"the swarm did not become whole and idle: {status}")

    async def lose_peer(self, prompt: list[int], leg: int, fault: signal.Signals) -> float:
        options = request(_TOKENS, temperature=1.0, seed=prompt[0])

        def strike(trace: Trace) -> None:
            if len(trace.ids) == _TOKENS_BEFORE:
                # Waiting for the process to die would stamp a token in flight late, and shorten the pause.
                self._local.peer(trace.routes[0].legs[leg].peer).process.send_signal(fault)

        trace = await follow(self._swarm, prompt, options, on_token=strike)
        first, last = trace.routes[0].legs, trace.routes[-1].legs
        victim = self._local.peer(first[leg].peer)
        if killed := fault == signal.SIGKILL:
            victim.kill()
            victim.launch()
        else:
            victim.thaw()
        expected = await follow(self._undisturbed, prompt, options)
        if killed:
            await trio.to_thread.run_sync(victim.wait_ready)
        self._require(last[leg].peer != victim.id, "the stream ended without needing a replacement")
        self._require(last[leg].cached == 0, f"the replacement already held {last[leg].cached} tokens")
        self._require(trace.ids == expected.ids, f"tokens {trace.ids} differ from {expected.ids}")
        await self.settle()
        return trace.longest_pause(since=trace.times[_TOKENS_BEFORE - 1])

    async def cancel(self, prompt: list[int]) -> float:
        async with self._swarm.generate(prompt, **request(_ENDLESS)) as stream:
            for _ in range(_TOKENS_BEFORE):
                await anext(stream)
            began = time.perf_counter()
        seconds = time.perf_counter() - began  # leaving the block cancels, and waits for the ending
        closed = stream.error.closed if isinstance(stream.error, Cancelled) else []
        self._require([leg.confirmed for leg in closed] == [True, True], f"a cancel closed {closed}")
        return seconds

    async def freeze_client(self, prompt: list[int]) -> float:
        processes = multiprocessing.get_context("spawn")
        ours, theirs = processes.Pipe()
        client = processes.Process(target=_read_until_frozen, args=(self._local.invite, prompt, theirs))
        client.start()
        theirs.close()
        try:
            session = await trio.to_thread.run_sync(ours.recv)
            assert client.pid is not None
            os.kill(client.pid, signal.SIGSTOP)
            began = time.perf_counter()
            held = sum(peer.cache_reserved_bytes for peer in (await self._swarm.status()).peers)
            await self.settle()
            seconds = time.perf_counter() - began
        finally:
            client.kill()
            client.join()
        lines = self._local.peers[0].log.splitlines()
        finished = any(session in line and "ending=done" in line for line in lines)
        self._require(held and not finished, "the frozen client's stream ended by itself")
        return seconds

    async def refuse(self, prompt: list[int], tokens: int) -> float:
        began = time.perf_counter()
        try:
            await follow(self._swarm, prompt, request(tokens))
        except (InvalidRequest, TooLong):
            pass
        else:
            self._require(False, "a bad request was answered")
        return time.perf_counter() - began


async def measure(
    local: LocalSwarm, reference: LocalSwarm, contexts: list[int], count: int, conditions: Conditions
) -> dict[tuple[str, int], list[float]]:
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    prompts = Prompts()
    async with connect(local.invite) as swarm, connect(reference.invite) as undisturbed:
        trials = Trials(local, swarm, undisturbed, conditions)
        await trials.settle()
        for context in contexts:
            for trial in range(count):
                note(f"context {context}, trial {trial + 1} of {count}")
                for event, fault in [(KILL, signal.SIGKILL), (FREEZE, signal.SIGSTOP)]:
                    prompt = prompts.cold(context)
                    seconds[event, context].append(await trials.lose_peer(prompt, trial % 2, fault))
                # These do not depend on a cold prompt, so they reuse the last one.
                for _ in range(_QUICK_REPEATS):
                    seconds[CANCEL, context].append(await trials.cancel(prompt))
                    seconds[REFUSAL, context].append(await trials.refuse([*prompt[:-1], 2**30], 1))
                    seconds[REFUSAL, context].append(await trials.refuse(prompt, 10**9))
                seconds[FROZEN_CLIENT, context].append(await trials.freeze_client(prompt))
    return seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--trials", type=positive, default=4, help="of each fault, at each context")
    parser.add_argument("--contexts", type=positive, nargs="+", default=[TARGET_CONTEXT, 2000])
    options = parser.parse_args()
    conditions = Conditions()
    with local_swarm(MODEL) as local, local_swarm(MODEL) as reference:
        whole = reference.launch("auto")
        local.start(*SPANS)
        whole.wait_ready()
        seconds = trio.run(measure, local, reference, options.contexts, options.trials, conditions)

    rows = []
    for event, target in TARGETS.items():
        samples = [seconds[event, context] for context in options.contexts]
        figures = [duration(summary(each)) for each in samples for summary in (statistics.median, max)]
        judged = seconds[event, TARGET_CONTEXT]
        goal = verdict(duration(target), max(judged) <= target) if judged else duration(target)
        rows.append([event, len(samples[0]), *figures, goal])
    columns = [f"{name} at {context:,}" for context in options.contexts for name in ("Median", "Worst")]
    print_heading(MODEL)
    print_table(["Event", "Trials", *columns, f"Target for the worst at {TARGET_CONTEXT}"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
