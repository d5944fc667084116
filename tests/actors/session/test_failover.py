"""A stream goes on with the same tokens, whichever part of its route is lost."""

import pytest
import trio

from peerd.protocol import limits
from tests.simulation.fake_model import BLOCKS
from tests.simulation.swarm import simulated

THIRDS = [(0, 2), (2, 4), (4, 6)]
LONG = [2, 3, 4, 5, 6] * 100
SILENCE = (limits.SILENT_TICKS + 1) * limits.TICK_SECONDS


async def streaming(swarm, spans=THIRDS, prompt=LONG, tokens=40):
    """An entry that holds no blocks, the peers, and a request that has given a few tokens."""
    await swarm.add_peer(None)
    peers = await swarm.add_peers(*spans)
    client = await swarm.add_client()
    request = client.generate(prompt, max_new_tokens=tokens)
    await request.until(tokens=5)
    return peers, request


@pytest.mark.parametrize("third", range(3))
@pytest.mark.parametrize("split", [False, True])
@simulated
async def test_only_a_killed_peers_blocks_are_computed_again(swarm, third, split):
    peers, request = await streaming(swarm)
    start, end = THIRDS[third]
    peers[third].kill()
    heirs = await swarm.add_peers(*([(start, start + 1), (start + 1, end)] if split else [(start, end)]))
    await request.assert_reference()
    once = 2 * (len(LONG) + 39)
    assert [peer.engine.computed for peer in peers if peer.alive] == [once, once]
    assert sum(heir.engine.computed for heir in heirs) == once
    await swarm.assert_clean()


@simulated
async def test_survivors_keep_their_boundaries_when_a_spare_holds_everything(swarm):
    peers, request = await streaming(swarm)
    spare = await swarm.add_peer((0, 6))
    peers[1].kill()
    await request.assert_reference()
    assert [(leg.peer, leg.start) for leg in request.routes[-1].legs] == [
        (peers[0].name, 0),
        (spare.name, 2),
        (peers[2].name, 4),
    ]


@simulated
async def test_a_second_loss_during_the_replay_changes_nothing(swarm):
    _, request = await streaming(swarm, [*THIRDS, (2, 4), (2, 4)])
    swarm.holder(request, 2).kill()
    await request.until(routes=2)
    await trio.sleep(0.4)
    heir = swarm.holder(request, 2)
    assert 0 < heir.engine.computed < 2 * len(LONG)
    heir.kill()
    await request.assert_reference()


@simulated
async def test_two_legs_may_be_lost_at_once(swarm):
    _, request = await streaming(swarm, THIRDS * 2)
    swarm.holder(request, 0).kill()
    swarm.holder(request, 5).freeze()
    await request.assert_reference()


@simulated
async def test_a_frozen_peer_is_routed_round_shown_as_gone_and_harmless_when_it_wakes(swarm):
    _, request = await streaming(swarm, [*THIRDS, (2, 4)], prompt=[2, 3], tokens=400)
    sleeper = swarm.holder(request, 2)
    sleeper.freeze()
    await request.until(routes=2)
    assert [peer.id for peer in (await swarm.clients[0].status()).gone] == [sleeper.name]
    await request.until(tokens=20)
    sleeper.thaw()
    await request.assert_reference()
    assert len(request.routes) == 2
    assert request.longest_pause < SILENCE + 0.2
    await swarm.assert_clean(after=5)
    assert (await swarm.clients[0].status()).gone == []


@simulated
async def test_losing_the_only_holder_names_its_blocks_and_service_returns_with_it(swarm):
    peers, request = await streaming(swarm)
    peers[1].freeze()
    frozen_at = trio.current_time()
    await request.end()
    assert request.code == "no_route"
    assert "2:4" in request.ending.message
    assert request.ended - frozen_at < 10
    assert [leg.confirmed for leg in request.ending.closed] == [True, False, True]
    await swarm.assert_clean()
    peers[1].thaw()
    await swarm.clients[0].generate([2], max_new_tokens=3).assert_reference()


@simulated
async def test_a_session_waits_for_a_peer_that_restarts(swarm):
    peers, request = await streaming(swarm)
    peers[2].kill()
    await trio.sleep(4)
    await peers[2].start()
    await request.assert_reference()


@pytest.mark.parametrize("fault", ["kill", "freeze", "stop"])
@simulated
async def test_the_client_resumes_at_another_entry(swarm, fault):
    peers, request = await streaming(swarm)
    getattr(swarm.peers[0], fault)()
    await request.assert_reference()
    assert (request.ending.prompt_tokens, request.ending.completion_tokens) == (len(LONG), 40)
    assert sum(peer.engine.computed for peer in peers) <= BLOCKS * (len(LONG) + 41)
    await swarm.assert_clean(after=SILENCE)


@simulated
async def test_a_client_without_any_entry_says_so(swarm):
    _, request = await streaming(swarm)
    for peer in swarm.peers:
        peer.kill()
    await request.end()
    assert request.code == "unreachable"
    assert [leg.confirmed for leg in request.ending.closed] == [False] * 3


@pytest.mark.parametrize("one_way", [False, True])
@simulated
async def test_the_entry_relays_between_legs_that_cannot_reach_each_other(swarm, one_way):
    peers, request = await streaming(swarm)
    swarm.internet.partition(peers[0].name, peers[1].name, one_way=one_way)
    await request.assert_reference()
    assert len(request.routes) == 2


@simulated
async def test_a_long_prompt_on_a_slow_peer_needs_no_timeout_raised(swarm):
    await swarm.add_peer((0, 3))
    await swarm.add_peer((3, 6), seconds=0.1)
    client = await swarm.add_client()
    request = client.generate(LONG, max_new_tokens=2)
    await request.until(progress=1)
    asked = trio.current_time()
    assert (await client.status()).ready
    assert trio.current_time() - asked < 0.1
    await request.assert_reference()
    assert request.ended - request.started > 20 * SILENCE
    reached = [progress.done for progress in request.progress]
    assert reached == sorted(set(reached)) and len(reached) >= 4 and reached[-1] == 500
    assert len(request.routes) == 1
    assert not swarm.observer.find("peer lost")


@simulated
async def test_a_pause_of_the_whole_machine_blames_nobody(swarm):
    _, request = await streaming(swarm)
    for machine in swarm.peers + swarm.clients:
        machine.freeze()
    await trio.sleep(600)
    for machine in swarm.peers + swarm.clients:
        machine.thaw()
    await request.assert_reference()
    assert len(request.routes) == 1


@simulated
async def test_a_peer_whose_engine_hangs_fails_its_own_legs(swarm):
    _, request = await streaming(swarm, [(0, 6), (0, 6)], prompt=[2])
    swarm.holder(request, 0).seconds = 100
    await request.assert_reference()
    assert [peer.end for peer in (await swarm.clients[0].status()).peers] == [6, None, None]
    assert limits.ENGINE_STALL_SECONDS <= request.longest_pause < limits.ENGINE_STALL_SECONDS + 30


@simulated
async def test_a_leg_does_not_reuse_a_cache_made_from_other_arithmetic(swarm):
    (head, tail), request = await streaming(swarm, [(0, 3), (3, 6)])
    await swarm.add_peer((0, 3), precision="coarse")
    same = await swarm.add_peer((0, 3))
    head.kill()
    await request.until(routes=2)
    assert swarm.holder(request, 0) is same
    assert request.routes[-1].legs[1].cached > len(LONG)
    same.kill()
    await request.until(routes=3)
    assert (request.routes[-1].legs[1].peer, request.routes[-1].legs[1].cached) == (tail.name, 0)


@simulated
async def test_the_client_can_resume_at_a_peer_that_joined_during_its_stream(swarm):
    first = await swarm.add_peer((0, 6))
    request = (await swarm.add_client()).generate([2], max_new_tokens=100)
    await request.until(tokens=1)
    await swarm.add_peer((0, 6))
    await request.until(tokens=20)
    first.kill()
    await request.assert_reference()


@simulated
async def test_a_frozen_entry_that_also_held_a_leg_costs_only_one_silence(swarm):
    entry, _, _ = await swarm.add_peers((0, 3), (3, 6), (0, 3))
    request = (await swarm.add_client(entry, swarm.peers[1])).generate([2], max_new_tokens=40)
    await request.until(tokens=5)
    assert swarm.holder(request, 0) is entry
    entry.freeze()
    await request.assert_reference()
    assert request.longest_pause < SILENCE + 0.2
