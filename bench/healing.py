"""How a swarm that places itself starts, mends a loss and restarts: `python -m bench.healing`.

Three peers get only `--memory`, enough for a little over half of the model, and join a peer without blocks at
the same moment. Each is then killed in turn, and started again once the swarm is ready. Last, a fourth joins,
and every peer is drained and restarted in turn while streams run, whose answers must not change.
"""

import time
from collections.abc import Callable

import trio

from bench.report import duration, parser_for, print_heading, print_table, verdict
from bench.swarm import LocalSwarm, PeerProcess, local_swarm
from peerd.client import connect
from peerd.daemon.admin.commands import ask_peer
from peerd.protocol.doctor.status import Status

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = ("--memory", "195MB", "--listen", "127.0.0.1")
TARGET_SECONDS = 30
STREAMS = 3


def seconds_until_ready(swarm: LocalSwarm, act: Callable[[], object]) -> float:
    started = time.monotonic()
    act()
    while not ask_peer(swarm.peers[0].state_dir, "status", Status).ready:
        time.sleep(0.1)
    return time.monotonic() - started


def restart(peer: PeerProcess) -> None:
    peer.process.terminate()
    peer.process.communicate()
    peer.launch()
    peer.wait_ready()


async def restart_under_load(swarm: LocalSwarm) -> int:
    """Returns how many requests were answered. One that fails or differs raises."""
    answers: dict[int, str] = {}
    count, restarted = 0, trio.Event()

    async def keep_asking(seed: int) -> None:
        nonlocal count
        while not restarted.is_set():
            async with client.generate("Once upon a time", max_new_tokens=40, seed=seed) as stream:
                text = await stream.text()
            if answers.setdefault(seed, text) != text:
                raise RuntimeError(f"the answer for seed {seed} changed")
            count += 1

    async with connect(swarm.invite) as client, trio.open_nursery() as nursery:
        for seed in range(STREAMS):
            nursery.start_soon(keep_asking, seed)
        await trio.sleep(5)  # for the undisturbed answers
        for peer in swarm.peers:
            await trio.to_thread.run_sync(restart, peer)
        restarted.set()
    return count


def main() -> None:
    parser_for(__doc__).parse_args()
    print_heading(MODEL)
    with local_swarm(MODEL) as swarm:
        swarm.start("none", options=OPTIONS)
        start = seconds_until_ready(swarm, lambda: swarm.start("auto", "auto", "auto", options=OPTIONS))
        times = {"Ready, from the launch": start}
        for number, peer in enumerate(swarm.peers[1:], 1):
            times[f"Ready again after peer {number} is killed"] = seconds_until_ready(swarm, peer.kill)
            peer.launch()
            peer.wait_ready()
        target = f"{TARGET_SECONDS} s"
        print_table(
            ["", "Time", "Target"],
            [[name, duration(each), verdict(target, each < TARGET_SECONDS)] for name, each in times.items()],
        )
        swarm.start("auto", options=OPTIONS)
        print(f"{trio.run(restart_under_load, swarm)} requests through the restarts, none failed or changed")


if __name__ == "__main__":
    main()
