"""Counts the tasks of idle peers in a way that can be compared before and after a run.

A peer runs a fixed number of tasks for each connection, and a pair of peers may hold one or two. So that
number is measured, by connecting one more client, and each connection's tasks are taken off. Gossip and
discovery come and go, so every count is the commonest of several samples.
"""

import statistics
from collections.abc import Sequence

import psutil
import trio

from bench.swarm import PeerProcess
from peerd.client import Swarm, connect

_SAMPLES = 9


def _connections(peer: PeerProcess) -> int:
    sockets = psutil.Process(peer.process.pid).net_connections("tcp")
    return sum(socket.status == psutil.CONN_ESTABLISHED for socket in sockets)


async def own_tasks(swarm: Swarm, peers: Sequence[PeerProcess], per_connection: int) -> list[int]:
    """For each peer, the tasks that no connection accounts for. All of `peers` must be answering."""
    samples = []
    for _ in range(_SAMPLES):
        tasks = {peer.id: peer.tasks for peer in (await swarm.status()).peers}
        samples.append([tasks[peer.id] - per_connection * _connections(peer) for peer in peers])
        await trio.sleep(0.1)
    return [statistics.mode(counts) for counts in zip(*samples, strict=True)]


async def tasks_per_connection(swarm: Swarm, peer: PeerProcess) -> int:
    [before] = await own_tasks(swarm, [peer], 0)
    async with connect(peer.invite):
        [after] = await own_tasks(swarm, [peer], 0)
    return after - before
