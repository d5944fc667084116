"""A request waits for blocks that are on their way, and says why."""

import itertools

import trio

from peerd.protocol import limits
from peerd.protocol.membership.records import Claim, Intent
from peerd.protocol.model import Blocks
from peerd.protocol.requests.events import Waiting
from peerd.protocol.wire.links import Mailbox
from tests.simulation.swarm import simulated


async def half_a_swarm(swarm):
    """A client, and the link on which the entry states its intent."""
    entry = await swarm.add_peer((0, 3))
    return await swarm.add_client(), entry.world.link_to_dht(Mailbox())


def reasons(request):
    return [event.reason for event in request.events if isinstance(event, Waiting)]


@simulated
async def test_a_request_outwaits_a_long_loading_and_hears_of_it_once_a_second(swarm):
    client, intents = await half_a_swarm(swarm)
    request = client.generate([2], max_new_tokens=3)
    for done, pause in zip(range(100), itertools.chain([100, 100], itertools.repeat(0.1)), strict=False):
        intents.send(Intent(claim=Claim(Blocks(3, 6), "reading", done, 100)))
        await trio.sleep(pause)
    assert "…peer0 is loading blocks 3:6 (1%)" in reasons(request)
    assert 8 <= len(reasons(request)) <= 13
    assert swarm.peers[0].sessions._sessions[0].call.describe().state.endswith("blocks 3:6 (99%)")
    await swarm.add_peer((3, 6))
    await request.assert_reference()


@simulated
async def test_a_loading_that_stalls_or_leaves_a_gap_ends_the_wait(swarm):
    client, intents = await half_a_swarm(swarm)
    for end, seconds, words in [
        (5, limits.MISSING_BLOCKS_SECONDS, "no peer serves blocks 3:6"),
        (6, limits.STALLED_LOADING_SECONDS, "no advance"),
    ]:
        intents.send(Intent(claim=Claim(Blocks(3, end))))
        request = await client.generate([2]).end()
        assert request.code == "no_route" and words in request.ending.message
        assert seconds <= request.ended - request.started < seconds + 1


@simulated
async def test_no_route_names_a_paused_peer(swarm):
    client, intents = await half_a_swarm(swarm)
    intents.send(Intent(paused=True))
    assert "`swarmctl resume` on …peer0" in (await client.generate([2]).end()).ending.message


@simulated
async def test_a_queued_request_says_that_it_waits_for_cache(swarm):
    await swarm.add_peer((0, 6), tokens=60, seconds=0.01)
    client = await swarm.add_client()
    await client.generate([2], max_new_tokens=49).until(tokens=1)
    request = client.generate([3], max_new_tokens=49)
    await request.assert_reference()
    assert reasons(request) == ["queued until the peers have cache for 50 tokens"]
