"""Weights from peers: `python -m bench.weights`.

Two peers serve a random model of 380 MB. A process with an empty cache fetches a third of its blocks from
one of them, as a joiner does: on loopback, then through one queue that `tc` drains at 100 Mbit/s, alone and
beside a stream, whose every message waits in that queue too. It needs `unshare`, `ip` and `tc`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import trio

from bench.report import Conditions, parser_for, print_heading, print_table, verdict
from bench.streams import Prompts, Trace, follow, request
from bench.swarm import PeerProcess, local_swarm
from peerd.client import connect
from peerd.daemon.weights.taking import SwarmMembers
from peerd.engine.files.shared.opening import open_shared
from peerd.network.identity import new_secret
from peerd.network.p2p import open_transport
from peerd.network.switchboard import open_switchboard
from peerd.protocol.membership.invite import parse_invite
from peerd.protocol.model import Blocks
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetSwarm, SwarmInfo
from tests.models import save_tiny_llama

SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 8}
BLOCKS, THIRD = 12, Blocks(4, 8)
LINK_BYTES_PER_SECOND = 100e6 / 8


class Fetch(msgspec.Struct):
    began: float
    ended: float
    received: int
    needed: int
    taker_seconds: float  # of processor time
    giver_seconds: float

    @property
    def rate(self) -> float:
        return self.received / (self.ended - self.began)


async def take(invite: str, giver: psutil.Process) -> Fetch:
    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), sum(giver.cpu_times()[:2])

    def fetch() -> Fetch:
        checkpoint = open_shared(swarm.manifest, members, lambda *_: None)
        checkpoint.prefetch(THIRD, lambda *_: None)
        weights, before = checkpoint.weights(lambda *_: None), clocks()
        weights.read(f"model.layers.{THIRD.start}.input_layernorm.weight")  # which fetches them all
        ended, taker_seconds, giver_seconds = clocks()
        blocks = tuple(f"model.layers.{block}." for block in range(THIRD.start, THIRD.end))
        needed = sum(weights.read(name).nbytes for name in weights if name.startswith(blocks))  # type: ignore[union-attr]
        spent = taker_seconds - before[1], giver_seconds - before[2]
        return Fetch(before[0], ended, members.received_bytes, needed, *spent)

    parsed = parse_invite(invite)
    async with open_transport(new_secret(), parsed.key) as node, open_switchboard(node) as network:
        swarm = await ask(network, parsed.contact, DHT_SERVICE, GetSwarm(), SwarmInfo)
        members = SwarmMembers(network, [parsed.contact])
        return await trio.to_thread.run_sync(fetch)


async def fetch_from(giver: PeerProcess) -> Fetch:
    command = [sys.executable, "-m", "bench.weights", "--take", giver.invite, str(giver.process.pid)]
    with tempfile.TemporaryDirectory(prefix="peerd-") as cache:
        done = await trio.run_process(
            command, capture_stdout=True, env=os.environ | {"XDG_CACHE_HOME": cache}
        )
    return msgspec.json.decode(done.stdout, type=Fetch)


async def beside_a_stream(giver: PeerProcess) -> tuple[Fetch, float, float]:
    """Also the stream's tokens a second before the fetch, and during it."""
    prompts, traces = Prompts(ids=range(10, 300)), list[Trace]()

    async def stream() -> None:
        while True:
            traces.append(Trace())
            await follow(swarm, prompts.cold(4), request(200), traces[-1])

    async with connect(giver.invite) as swarm, trio.open_nursery() as nursery:
        alone = await follow(swarm, prompts.cold(4), request(200))
        nursery.start_soon(stream)
        fetch = await fetch_from(giver)
        nursery.cancel_scope.cancel()
    tokens = sum(fetch.began < moment < fetch.ended for trace in traces for moment in trace.times)
    return fetch, alone.decode_rate, tokens / (fetch.ended - fetch.began)


def configure(command: str) -> None:
    subprocess.run(command.split(), check=True, env={"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"})


def measure(folder: Path) -> None:
    configure("ip link set lo up")
    with local_swarm(save_tiny_llama(folder, blocks=BLOCKS, **SHAPE)) as peers:  # type: ignore[arg-type]
        giver, _ = peers.start("0:6", "6:12", options=("--threads", "1"))
        fast = trio.run(fetch_from, giver)
        configure("ip link set lo mtu 1500")
        configure("tc qdisc add dev lo root tbf rate 100mbit burst 32kb latency 100ms")
        slow = trio.run(fetch_from, giver)
        shared, alone, beside = trio.run(beside_a_stream, giver)
    per_core = [fast.received / max(each, 0.01) for each in (fast.giver_seconds, fast.taker_seconds)]
    used, used_beside = (each.rate / LINK_BYTES_PER_SECOND for each in (slow, shared))
    ratio, kept = fast.received / fast.needed, beside / alone
    taking = shared.taker_seconds / (shared.ended - shared.began)
    print_heading("Weights from a peer")
    print_table(
        ["Measure", "Figure", "Target"],
        [
            ["Bytes received, of those needed", f"{ratio:.4f}", verdict("1.1", ratio <= 1.1)],
            ["Loopback", f"{fast.rate / 1e6:.0f} MB/s", verdict("110", fast.rate >= 110e6)],
            [
                "For a processor second, giving and taking",
                " and ".join(f"{each / 1e6:.0f} MB" for each in per_core),
                verdict("110", min(per_core) >= 110e6),
            ],
            ["100 Mbit/s used", f"{used:.0%}", verdict("80%", used > 0.8)],
            ["100 Mbit/s used beside a stream", f"{used_beside:.0%}", verdict("80%", used_beside > 0.8)],
            ["The taker's share of a core meanwhile", f"{taking:.0%}", ""],
            ["The stream's speed", f"{kept:.0%} of {alone:.0f} tokens/s", verdict("80%", kept >= 0.8)],
        ],
    )
    conditions = Conditions()
    conditions.require(fast.received >= fast.needed, "the weights did not come from the peer")
    conditions.exit()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--take", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.take:
        print(
            msgspec.json.encode(
                trio.run(take, options.take[0], psutil.Process(int(options.take[1])))
            ).decode()
        )
    elif options.inside:
        with tempfile.TemporaryDirectory(prefix="peerd-") as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            measure(Path(folder, "model"))
    else:
        again = [sys.executable, "-m", "bench.weights", "--inside"]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *again])


if __name__ == "__main__":
    main()
