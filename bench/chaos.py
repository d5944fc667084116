"""Requests through a swarm whose peers keep failing: `python -m bench.chaos`.

A lone, undisturbed peer first answers every request. Then four clients send the same requests, greedy
and sampled, some with a shared prefix, through six peers with two different splits. Each request enters
at a random healthy peer. Meanwhile peers are killed and restarted, or frozen and thawed, several at once,
but never the last healthy holder of a block. Two faults in three are aimed at a leg in use. The seed
fixes the requests and the draws of the faults; where a fault lands in a stream is up to the machine.

Every answer must equal the undisturbed one. Afterwards no peer may hold a session, a leg or a reserved
byte, or more tasks than before (see `bench.leftovers`). The entry without blocks is only ever frozen,
so that at least one process carries whatever the whole run leaks.
"""

import random
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import trio

from bench.leftovers import own_tasks, tasks_per_connection
from bench.recovery import MODEL
from bench.report import Conditions, note, parser_for, positive, print_heading, print_table, verdict
from bench.streams import Prompts, Trace, follow, request, wait_until_idle
from bench.swarm import LocalSwarm, PeerProcess, local_swarm
from peerd.client import SwarmError, connect
from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import missing_blocks

BLOCKS = 30
SPANS = (None, Blocks(0, 15), Blocks(15, 30), Blocks(0, 10), Blocks(10, 20), Blocks(20, 30))
CLIENTS = 4
_REQUEST_SECONDS = 120  # turns a hang into a failure
_SETTLE_ATTEMPTS = 10
_AIMED_SHARE = 2 / 3


@dataclass
class Case:
    prompt: list[int]
    options: dict[str, Any]
    entries: list[int]  # peers, in the order that the client tries them
    expected: Trace | None = None
    trace: Trace | None = None
    running: bool = False
    error: SwarmError | None = None

    @property
    def agrees(self) -> bool:
        if self.error or not self.trace or not self.expected:
            return False
        return (self.trace.ids, self.trace.text) == (self.expected.ids, self.expected.text)


def draw_cases(count: int, seed: int) -> list[Case]:
    draw, prompts = random.Random(seed), Prompts(seed)
    shared = prompts.cold(150)
    cases = []
    for _ in range(count):
        prompt = draw.choice([[], [], shared]) + prompts.cold(draw.choice([4, 16, 64, 200]))
        sampling = draw.choice([{}, {"temperature": 1.0}, {"temperature": 0.8, "top_p": 0.9, "top_k": 50}])
        options = request(
            draw.randint(8, 48), seed=draw.getrandbits(32), timeout=_REQUEST_SECONDS, **sampling
        )
        cases.append(Case(prompt, options, draw.sample(range(len(SPANS)), len(SPANS))))
    return cases


async def share_out(cases: list[Case], send: Callable[[Case], Awaitable[None]]) -> None:
    waiting = iter(enumerate(cases, 1))

    async def client() -> None:
        for number, case in waiting:
            await send(case)
            if number % 25 == 0:
                note(f"request {number} of {len(cases)}")

    async with trio.open_nursery() as nursery:
        for _ in range(CLIENTS):
            nursery.start_soon(client)


async def answer_undisturbed(invite: str, cases: list[Case]) -> None:
    async def send(case: Case) -> None:
        case.expected = await follow(swarm, case.prompt, case.options)

    async with connect(invite) as swarm:
        await share_out(cases, send)


class Storm:
    def __init__(self, peers: list[PeerProcess], cases: list[Case], seed: int) -> None:
        self.faults: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self._spans = dict(zip(peers, SPANS, strict=True))
        self._peers = peers
        self._cases = cases
        self._draw = random.Random(seed)
        self._down: set[PeerProcess] = set()
        self._token_came = trio.Event()

    async def run(self) -> None:
        """Returns once every request has ended and every peer is back."""
        async with trio.open_nursery() as outages, trio.open_nursery() as striking:
            striking.start_soon(self._keep_striking, outages)
            await share_out(self._cases, self._send)
            striking.cancel_scope.cancel()

    async def _send(self, case: Case) -> None:
        case.trace, case.running = Trace(), True
        entries = sorted((self._peers[index] for index in case.entries), key=self._down.__contains__)
        try:
            async with connect([peer.invite for peer in entries]) as swarm:
                await follow(swarm, case.prompt, case.options, case.trace, lambda _: self._token_came.set())
        except SwarmError as error:
            case.error = error
        case.running = False

    def _can_spare(self, victim: PeerProcess) -> bool:
        others = (span for peer, span in self._spans.items() if span and peer not in {victim, *self._down})
        return victim not in self._down and not missing_blocks(others, BLOCKS)

    def _in_use(self) -> set[str]:
        traces = [case.trace for case in self._cases if case.running and case.trace and case.trace.routes]
        return {leg.peer for trace in traces for leg in trace.routes[-1].legs}

    async def _keep_striking(self, outages: trio.Nursery) -> None:
        while True:
            await trio.sleep(self._draw.uniform(0.2, 1.5))
            order = self._draw.sample(self._peers, len(self._peers))
            kind, seconds = self._draw.choice(["kill", "kill", "freeze"]), self._draw.uniform(0.2, 5)
            aimed = self._draw.random() < _AIMED_SHARE
            while aimed and not any(peer.id in self._in_use() for peer in filter(self._can_spare, order)):
                self._token_came = trio.Event()
                await self._token_came.wait()
            victims = (peer for peer in order if not aimed or peer.id in self._in_use())
            if victim := next(filter(self._can_spare, victims), None):
                self._down.add(victim)
                outages.start_soon(self._outage, victim, kind if self._spans[victim] else "freeze", seconds)

    async def _outage(self, victim: PeerProcess, kind: str, seconds: float) -> None:
        self.faults[kind] += 1
        self.hits[kind] += victim.id in self._in_use()
        if kind == "kill":
            victim.kill()
            await trio.sleep(seconds / 4)  # starting takes a while too
            victim.launch()
            await trio.to_thread.run_sync(victim.wait_ready)
        else:
            victim.freeze()
            await trio.sleep(seconds)
            victim.thaw()
        self._down.remove(victim)


async def disturb(local: LocalSwarm, storm: Storm) -> dict[str, int]:
    """Runs the storm, and counts what it left behind."""
    peers = local.peers
    async with connect(local.invite) as swarm:
        await wait_until_idle(swarm, len(peers))
        per_connection = await tasks_per_connection(swarm, peers[0])
        before = await own_tasks(swarm, peers, per_connection)
    await storm.run()
    async with connect(local.invite) as swarm:
        status = await wait_until_idle(swarm, len(peers))
        left = {
            "Peers that do not answer": len(peers) - len(status.peers),
            "Sessions left": sum(peer.sessions for peer in status.peers),
            "Legs left": sum(peer.legs for peer in status.peers),
            "Reserved bytes left": sum(peer.cache_reserved_bytes for peer in status.peers),
        }
        # Dials to addresses that restarted peers gave up take a few seconds to end.
        for _ in range(_SETTLE_ATTEMPTS if len(status.peers) == len(peers) else 0):
            after = await own_tasks(swarm, peers, per_connection)
            note(f"tasks beside {per_connection} for each connection: {before} before, {after} after")
            left["Tasks left"] = sum(max(now - then, 0) for now, then in zip(after, before, strict=True))
            if not left["Tasks left"]:
                break
    return left


def moved_sessions(logs: list[str]) -> int:
    """How many sessions opened routes from more than one entry."""
    opened = (set(re.findall(r"route opened.*?session=(\w+)", log)) for log in logs)
    return sum(count > 1 for count in Counter(session for each in opened for session in each).values())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=positive, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = draw_cases(options.requests, options.seed)
    with local_swarm(MODEL) as reference:
        reference.start("auto")
        trio.run(answer_undisturbed, reference.invite, cases)
    with local_swarm(MODEL) as local:
        local.start(*(str(span or "none") for span in SPANS))
        storm = Storm(local.peers, cases, options.seed)
        left = trio.run(disturb, local, storm)
        logs = [peer.log for peer in local.peers]

    conditions = Conditions()
    for number, case in enumerate(cases, 1):
        conditions.require(case.agrees, f"request {number}: {case.error or 'the output differs'!r}")
    equal = sum(case.agrees for case in cases)
    reroutes = [len(case.trace.routes) - 1 for case in cases if case.trace and len(case.trace.routes) > 1]
    conditions.require(reroutes, "no fault made a stream re-route, so the run shows nothing; make it longer")
    rows = [
        ["Answers equal to the undisturbed", equal, verdict(str(len(cases)), equal == len(cases))],
        *(
            [f"{kind.title()}s (of a leg in use)", f"{storm.faults[kind]} ({storm.hits[kind]})", ""]
            for kind in ("kill", "freeze")
        ),
        ["Re-routes (streams)", f"{sum(reroutes)} ({len(reroutes)})", ""],
        ["Streams resumed at another entry", moved_sessions(logs), ""],
    ]
    for title, count in (left | {"Tracebacks in the logs": "".join(logs).count("Traceback")}).items():
        conditions.require(not count, f"{title}: {count}")
        rows.append([title, count, verdict("0", not count)])
    print_heading(f"{MODEL}, {len(cases)} requests, seed {options.seed}")
    print_table(["Measure", "Figure", "Target"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
