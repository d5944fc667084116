"""Peers learn of each other's comings and goings from signed records."""

from types import SimpleNamespace

import trio

from peerd.protocol import limits
from peerd.protocol.model import Blocks
from tests.simulation.swarm import simulated


def seen_by(peer):
    return {record.peer: [load.span.blocks for load in record.spans] for record in peer.sessions.entry.live}


@simulated
async def test_a_peer_is_known_to_all_once_it_is_ready(swarm):
    peers = await swarm.add_peers((0, 2), None, (2, 6))
    await trio.sleep(0.001)
    expected = {"peer0": [Blocks(0, 2)], "peer1": [], "peer2": [Blocks(2, 6)]}
    assert [seen_by(peer) for peer in peers] == [expected] * 3


@simulated
async def test_a_restarted_peer_replaces_its_older_record(swarm):
    first, second, third = await swarm.add_peers(None, None, (0, 2))
    await trio.sleep(60)
    third.kill()
    third.blocks = Blocks(4, 6)
    await third.start()
    for _ in range(20):
        await trio.sleep(1)
        assert seen_by(first)[third.name] == seen_by(second)[third.name] == [Blocks(4, 6)]


@simulated
async def test_a_peer_that_stops_says_so(swarm):
    first, second = await swarm.add_peers((0, 3), (3, 6))
    second.stop()
    await trio.sleep(0.01)
    assert list(seen_by(first)) == [first.name]
    status = await (await swarm.add_client()).status()
    assert (status.ready, status.missing, [(p.id, p.start, p.end) for p in status.gone]) == (
        False,
        [Blocks(3, 6)],
        [(second.name, 3, 6)],
    )


@simulated
async def test_peers_find_each_other_after_a_partition_that_outlasts_their_records(swarm):
    first, second = await swarm.add_peers((0, 3), (3, 6))
    swarm.internet.partition(first.name, second.name)
    await trio.sleep(limits.RECORD_LIFETIME_SECONDS + 10)
    assert list(seen_by(first)) == [first.name]
    swarm.internet.heal()
    await trio.sleep(35)
    assert len(seen_by(first)) == len(seen_by(second)) == 2


@simulated
async def test_a_peer_that_nobody_can_dial_meets_the_one_that_it_sights(swarm):
    [first] = await swarm.add_peers((0, 3))
    swarm.internet.filtered.add(first.name)
    [second] = await swarm.add_peers((3, 6))
    await trio.sleep(60)
    assert list(seen_by(first)) == [first.name]
    first.network._nearby = SimpleNamespace(sighted=[second.network.contact], locate=lambda contact: contact)
    await trio.sleep(8)
    assert len(seen_by(first)) == len(seen_by(second)) == 2
