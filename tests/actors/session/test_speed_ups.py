"""Batching, prefix reuse and speculation save work, and change no token."""

import pytest
import trio

from peerd.protocol.membership.contact import Address
from tests.simulation.fake_model import REPLAY_ROWS
from tests.simulation.swarm import simulated

HALVES = [(0, 3), (3, 6)]
SHARED = [2, 3, 4, 5, 6] * 60


@simulated
async def test_sessions_at_unequal_positions_share_engine_calls(swarm):
    peers = await swarm.add_peers(*HALVES)
    client = await swarm.add_client()
    for request in [client.generate([2] * length, max_new_tokens=30, seed=length) for length in range(1, 9)]:
        await request.assert_reference()
    assert all(len(peer.engine.batches) < 8 * 30 / 3 for peer in peers)


@simulated
async def test_with_several_sessions_all_peers_of_a_route_work_at_once(swarm):
    peers = await swarm.add_peers((0, 2), (2, 4), (4, 6), overhead=0.01)
    client = await swarm.add_client()
    for request in [client.generate([2], max_new_tokens=100, seed=seed) for seed in range(6)]:
        await request.assert_reference()
    assert all(peer.busy_seconds > 0.9 * (request.ended - request.started) for peer in peers)


@simulated
async def test_a_long_prompt_does_not_stall_a_running_stream(swarm):
    await swarm.add_peers(*HALVES, tokens=5000)
    client = await swarm.add_client()
    stream = client.generate([3], max_new_tokens=200)
    await stream.until(tokens=2)
    reader = client.generate([2] * 4000, max_new_tokens=1)
    await reader.assert_reference()
    await stream.until()
    await stream.assert_reference()
    assert reader.ended - reader.started > 10
    assert stream.longest_pause < 0.3


@pytest.mark.parametrize("still_running", [False, True])
@simulated
async def test_a_shared_prefix_is_computed_once(swarm, still_running):
    peers = await swarm.add_peers(*HALVES)
    client = await swarm.add_client()
    first = client.generate([*SHARED, 2], max_new_tokens=50)
    await (first.until(tokens=1) if still_running else first.end())
    second = client.generate([*SHARED, 3], max_new_tokens=50)
    await second.assert_reference()
    await first.assert_reference()
    assert second.ending.cached_tokens == len(SHARED)
    assert [peer.engine.computed for peer in peers] == [3 * (len(SHARED) + 100)] * 2


@simulated
async def test_a_leg_that_catches_up_from_a_snapshot_does_so_between_the_steps_of_others(swarm):
    peers = [await swarm.add_peer(blocks, snapshots=200) for blocks in HALVES]
    client = await swarm.add_client()
    await client.generate([*SHARED, 2], max_new_tokens=5).end()
    stream = client.generate([3], max_new_tokens=200)
    await stream.until(tokens=2)
    second = client.generate([*SHARED, 3, 3, 3], max_new_tokens=5)
    await second.assert_reference()
    await stream.assert_reference()
    assert second.ending.cached_tokens == len(SHARED)
    calls = 1 + (len(SHARED) - 200) // REPLAY_ROWS
    assert all(sum(3 in batch for batch in peer.engine.batches) >= calls for peer in peers)
    assert stream.longest_pause < (second.ended - second.started) / 5


async def seconds_for(client, **options):
    request = client.generate(SHARED[:100], max_new_tokens=200, **options)
    await request.assert_reference()
    return request.times[-1] - request.times[0], request.ending


@pytest.mark.parametrize(("draft_errors", "gain"), [(None, 1.3), (10, 3)])
@simulated
async def test_guesses_pay_on_a_slow_ring(swarm, draft_errors, gain):
    for peer in await swarm.add_peers(*HALVES, seconds=0.0002, draft_errors=draft_errors):
        swarm.internet.delays[peer.name] = 0.01
    client = await swarm.add_client()
    guessing, done = await seconds_for(client, speculate=True)
    plain, unguessed = await seconds_for(client, speculate=False)
    assert plain / guessing > gain
    assert done.accepted_tokens > unguessed.guessed_tokens == 0
    await swarm.assert_clean()


@pytest.mark.parametrize("draft_errors", [None, 1])
@simulated
async def test_guessing_turns_itself_off_where_a_guess_costs_as_much_as_a_token(swarm, draft_errors):
    swarm.addresses = (Address("one-host", 1),)  # or the guesses would run on a peer that is idle anyway
    await swarm.add_peers(*HALVES, draft_errors=draft_errors)
    _, done = await seconds_for(await swarm.add_client(), speculate=True)
    assert 0 < done.guessed_tokens < 60


@simulated
async def test_a_cache_that_cannot_go_back_is_not_guessed_on(swarm):
    await swarm.add_peer((0, 3), draft_errors=10)
    await swarm.add_peer((3, 6), rewinds=False)
    _, done = await seconds_for(await swarm.add_client(), speculate=True)
    assert done.guessed_tokens == 0


@simulated
async def test_a_draft_that_fails_does_not_fail_the_request(swarm):
    (peer,) = await swarm.add_peers((0, 6), draft_errors=10)
    peer.draft_engine.run = lambda batch: 1 / 0
    await seconds_for(await swarm.add_client(), speculate=True)
    assert len(swarm.observer.find("this session does without the draft model")) == 1
    await swarm.assert_clean()


@simulated
async def test_sessions_that_end_before_drafting_leave_no_draft_cache(swarm):
    (peer,) = await swarm.add_peers((0, 6), draft_errors=10)
    client = await swarm.add_client()
    await seconds_for(client, speculate=True)
    for _ in range(20):
        await client.generate(SHARED[:90], max_new_tokens=1, speculate=True).assert_reference()
    assert len(peer.draft_engine.caches) == 1


@simulated
async def test_sessions_through_peers_of_one_machine_merge_into_one_batch(swarm):
    swarm.addresses = (Address("one-host", 1),)
    peers = await swarm.add_peers(*HALVES, overhead=0.02)
    client = await swarm.add_client()
    requests = []
    for seed in range(4):
        requests.append(client.generate([2], max_new_tokens=100, seed=seed))
        await trio.sleep(0.03)
    for request in requests:
        await request.assert_reference()
    assert all(peer.engine.batches.count([1] * 4) > 90 for peer in peers)


@pytest.mark.parametrize(("delay", "merged"), [(0.001, True), (0.015, False)])
@simulated
async def test_a_whole_model_waits_for_sessions_that_return_within_a_turn(swarm, delay, merged):
    entry, whole = await swarm.add_peer(None), await swarm.add_peer((0, 6), overhead=0.02, seconds=0)
    swarm.internet.delays[whole.name] = delay
    client, requests = await swarm.add_client(entry), []
    for seed in range(4):
        requests.append(client.generate([2], max_new_tokens=100, seed=seed))
        await trio.sleep(0.03)
    for request in requests:
        await request.assert_reference()
    assert (whole.engine.batches.count([1] * 4) > 85) == merged
    assert requests[-1].ended - requests[-1].started < 1.15 * 100 * (0.02 + 2 * delay)
