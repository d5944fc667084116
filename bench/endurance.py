"""Sixteen real peers: what an idle one costs, and whether anything grows over many sessions and moves.

Moves are forced as an owner would cause them: by pausing every holder of a block, so that another must come.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import trio

from bench.swarm import LocalSwarm, PeerProcess, local_swarm
from peerd.client import Swarm, connect
from peerd.daemon.admin.commands import Handover, ask_peer
from peerd.protocol.doctor.status import Status
from peerd.protocol.model import Blocks
from tests.models import save_tiny_llama

_HALF_OF_THE_MODEL = ("--memory=1.02MB", "--max-length=64", "--threads=1")
_CLIENT_TASKS = 8
_PROMPTS = 50


def _status(swarm: LocalSwarm) -> Status:
    return ask_peer(swarm.peers[0].state_dir, "status", Status)


def _moves(swarm: LocalSwarm) -> int:
    return sum(peer.log.count("] moving") - peer.log.count("] staying") for peer in swarm.peers)


def _process(peer: PeerProcess) -> psutil.Process:
    return psutil.Process(peer.process.pid)


def _idle_shares(swarm: LocalSwarm, seconds: float) -> list[float]:
    def used() -> list[float]:
        return [sum(_process(peer).cpu_times()[:2]) for peer in swarm.peers]

    before = used()
    time.sleep(seconds)
    return [(after - start) / seconds for start, after in zip(before, used(), strict=True)]


def _force_a_move(swarm: LocalSwarm, choices: random.Random) -> None:
    held = [peer for peer in _status(swarm).peers if peer.start is not None]
    start = min(
        {peer.start for peer in held}, key=lambda s: (sum(p.start == s for p in held), choices.random())
    )
    paused = [swarm.peer(peer.id) for peer in held if peer.start == start]
    for peer in paused:
        ask_peer(peer.state_dir, "pause", Handover)
    while not _status(swarm).ready:
        time.sleep(0.5)
    for peer in paused:
        ask_peer(peer.state_dir, "resume", Blocks)


async def _run_sessions(client: Swarm, count: int, answers: dict[int, str]) -> None:
    numbers = iter(range(count))

    async def work() -> None:
        for number in numbers:
            seed = number % _PROMPTS
            async with client.generate(
                f"Story {seed}", max_new_tokens=4, seed=seed, ignore_eos=True
            ) as stream:
                text = await stream.text()
            if answers.setdefault(seed, text) != text:
                raise RuntimeError(f"the answer to prompt {seed} changed")

    async with trio.open_nursery() as nursery:
        for _ in range(_CLIENT_TASKS):
            nursery.start_soon(work)


def _print_levels(swarm: LocalSwarm, sessions: int) -> None:
    processes = [_process(peer) for peer in swarm.peers]
    memory = statistics.mean(process.memory_info().rss for process in processes) / 1e6
    handles = statistics.mean(process.num_fds() for process in processes)
    threads = statistics.mean(process.num_threads() for process in processes)
    tasks = statistics.mean(peer.tasks for peer in _status(swarm).peers)
    print(f"| {sessions:,} | {_moves(swarm)} | {memory:.1f} | {handles:.1f} | {threads:.1f} | {tasks:.1f} |")


async def _endure(swarm: LocalSwarm, sessions: int, moves: int, rounds: int) -> None:
    print("| Sessions | Moves | MB | Handles | Threads | Tasks |\n|---|---|---|---|---|---|")
    answers: dict[int, str] = {}
    choices = random.Random(0)
    _print_levels(swarm, 0)
    for done in range(1, rounds + 1):
        async with connect(choices.choice(swarm.peers).invite) as client:
            await _run_sessions(client, sessions // rounds, answers)
        while _moves(swarm) < moves * done // rounds:
            _force_a_move(swarm, choices)
        _print_levels(swarm, sessions * done // rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=16)
    parser.add_argument("--sessions", type=int, default=5000)
    parser.add_argument("--moves", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--idle-minutes", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, local_swarm(save_tiny_llama(Path(folder))) as swarm:
        swarm.start(*["auto"] * arguments.peers, options=_HALF_OF_THE_MODEL)
        for minute in range(1, arguments.idle_minutes + 1):
            shares = _idle_shares(swarm, 60)
            mean, most = statistics.mean(shares), max(shares)
            print(f"Idle minute {minute}, of one core: mean {mean:.2%}, most {most:.2%}", flush=True)
        trio.run(_endure, swarm, arguments.sessions, arguments.moves, arguments.rounds)


if __name__ == "__main__":
    main()
