"""Peers that place themselves, move, pause and return."""

import pytest
import trio

from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from peerd.protocol.placing.moves import Move
from tests.simulation.self_placing import LOADING_SECONDS, covered, start_together
from tests.simulation.swarm import simulated

PROMPT = [2, 3, 4]


async def stays_covered(swarm, seconds):
    for _ in range(2 * seconds):
        assert covered(swarm)
        await trio.sleep(0.5)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (3, 3, 3), (1, 1, 1, 1, 1, 1), (4, 1, 1)])
@simulated
async def test_peers_that_start_together_cover_the_model_and_then_keep_still(swarm, sizes):
    peers = await start_together(swarm, *sizes)
    await stays_covered(swarm, 60)
    assert [len(peer.loads) for peer in peers] == [1] * len(sizes)


@pytest.mark.parametrize("victim", range(4))
@simulated
async def test_a_stream_outlives_any_loss_that_the_others_have_memory_for(swarm, victim):
    peers = await start_together(swarm, 2, 2, 2, 2)
    client = await swarm.add_client(*peers)
    request = client.generate(PROMPT, max_new_tokens=100)
    await request.until(tokens=10)
    peers[victim].kill()
    await request.assert_reference()
    assert covered(swarm) and request.longest_pause < 15
    await swarm.assert_clean(after=5)


@simulated
async def test_an_idle_swarm_mends_a_gap_with_one_move(swarm):
    [doomed] = await start_together(swarm, 3, blocks=(3, 6))
    others = await start_together(swarm, 3)
    [spare] = await start_together(swarm, 3, blocks=(3, 6))
    others += await start_together(swarm, 3, 3)
    await trio.sleep(100)
    for peer in swarm.peers:
        if peer.blocks.end == 6:
            peer.kill()
    left = [peer for peer in others if peer.alive]
    loads = sum(len(peer.loads) for peer in left)
    await trio.sleep(30)
    assert not (doomed.alive or spare.alive) and len(left) > 1
    await stays_covered(swarm, 5)
    assert sum(len(peer.loads) for peer in left) == loads + 1


@simulated
async def test_peers_that_all_want_to_leave_the_same_blocks_never_uncover_them(swarm):
    await start_together(swarm, 3, blocks=(3, 6))
    spares = await start_together(swarm, 3, 3, blocks=(3, 6))
    movers = await start_together(swarm, 3, 3)
    assert [peer.blocks for peer in movers] == [Blocks(0, 3)] * 2
    movers += await start_together(swarm, 3, blocks=(0, 3))
    request = (await swarm.add_client()).generate(PROMPT, max_new_tokens=2000)
    for spare in spares:
        spare.stop()
    await stays_covered(swarm, 100)
    await request.assert_reference()
    assert sorted(peer.blocks.start for peer in movers) == [0, 0, 3]


@simulated
async def test_a_move_that_cannot_load_returns_to_its_blocks_and_does_not_try_again_soon(swarm):
    tails = await start_together(swarm, 3, 3, blocks=(3, 6))
    movers = await start_together(swarm, 3, 3)
    for peer in movers:
        peer.unreadable = {5}
    for tail in tails:
        tail.kill()
    await trio.sleep(200)
    assert [peer.loads for peer in movers] == [[Blocks(0, 3), Blocks(3, 6), Blocks(0, 3)]] * 2
    assert len(swarm.observer.find("could not load")) == 2


@simulated
async def test_a_rest_hands_the_stream_over_and_resuming_returns_to_the_same_blocks(swarm):
    await start_together(swarm, 6, 6)
    request = (await swarm.add_client()).generate(PROMPT, max_new_tokens=200)
    await request.until(tokens=5)
    peer = swarm.holder(request, 0)
    assert await peer.keeper.rest() and peer.span is None and request.ending is None
    await request.assert_reference()
    await peer.keeper.resume()
    assert peer.loads == [Blocks(0, 6)] * 2 and not swarm.observer.find("route failed")


@pytest.mark.parametrize(("tokens", "code"), [(100, "done"), (2000, "no_route")])
@simulated
async def test_an_only_holder_waits_a_bounded_time_for_its_sessions(swarm, tokens, code):
    [peer] = await start_together(swarm, 6)
    request = (await swarm.add_client()).generate(PROMPT, max_new_tokens=tokens)
    await request.until(tokens=5)
    assert peer.claims.held_alone() == [Blocks(0, 6)]
    with trio.fail_after(limits.DRAIN_SECONDS + 1):
        assert await peer.keeper.rest() == (code == "done")
    assert (await request.end()).code == code


@simulated
async def test_a_rest_abandons_loading_and_a_failed_return_leaves_the_peer_paused(swarm):
    [peer] = await start_together(swarm, 6)
    await peer.keeper.rest()
    swarm.nursery.start_soon(peer.keeper.resume)
    await trio.sleep(1)
    with trio.fail_after(LOADING_SECONDS - 2):
        await peer.keeper.rest()
    await trio.sleep(LOADING_SECONDS)
    assert peer.claims.intent.claim is None and peer.span is None
    peer.unreadable = {0}
    with pytest.raises(SetupError, match="damaged"):
        await peer.keeper.resume()
    assert peer.claims.intent.paused and peer.span is None


@simulated
async def test_resuming_in_the_middle_of_a_drain_keeps_the_weights_and_the_stream(swarm):
    [peer] = await start_together(swarm, 6)
    request = (await swarm.add_client()).generate(PROMPT, max_new_tokens=500)
    await request.until(tokens=5)
    swarm.nursery.start_soon(peer.keeper.rest)
    await trio.sleep(1)
    await peer.keeper.resume()
    await swarm.clients[0].generate(PROMPT, max_new_tokens=3).assert_reference()
    await request.assert_reference()
    assert len(peer.loads) == 1


@simulated
async def test_only_a_move_that_mends_a_gap_may_unload_blocks_that_nobody_else_holds(swarm):
    [peer] = await start_together(swarm, 3)
    assert await peer.claims.may_unload(Move(Blocks(3, 6), "gap"))
    assert not await peer.claims.may_unload(Move(Blocks(3, 6), "speed"))


@simulated
async def test_a_stream_waits_for_a_loading_peer_when_the_spare_has_too_little_room(swarm):
    [holder] = await start_together(swarm, 6)
    await swarm.add_peer((0, 6), tokens=10)
    await holder.claims.announce()
    request = (await swarm.add_client(swarm.peers[1])).generate(PROMPT, max_new_tokens=50)
    await request.until(tokens=5)
    holder.loading_seconds = 3 * int(limits.MISSING_BLOCKS_SECONDS)
    holder.kill()
    await holder.start()
    await request.assert_reference()


@simulated
async def test_a_peer_on_a_streams_route_moves_to_take_that_stream_from_a_draining_one(swarm):
    [tail] = await start_together(swarm, 3, blocks=(3, 6))
    [mover] = await start_together(swarm, 3, speed=2)
    await start_together(swarm, 3, blocks=(0, 3))
    client = await swarm.add_client(mover)
    request = client.generate(PROMPT, max_new_tokens=1000)
    await request.until(tokens=5)
    assert swarm.holder(request, 0) is mover
    tail.claims.state(stopping=True)
    assert await tail.keeper.rest()
    await request.assert_reference()
    assert mover.blocks == Blocks(3, 6) and not swarm.observer.find("staying")


@simulated
async def test_a_remembered_peer_that_is_switched_off_delays_only_the_first_announcement(swarm):
    (await swarm.add_peer(None)).freeze()
    [peer] = await start_together(swarm, 6)
    with trio.fail_after(1):
        await peer.claims.announce()
