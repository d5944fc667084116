"""A draining peer's sessions move where they can and run on where they cannot, and nothing fails."""

import trio

from peerd.client.dialogue import Dialogue
from peerd.protocol import limits
from peerd.protocol.doctor.rehearsal import RehearsedFailure
from tests.simulation.swarm import simulated

HALVES = [(0, 3), (3, 6)]
PROMPT = [2, 3, 4, 5, 6] * 4


async def streaming(swarm, spans=HALVES, tokens=200, **options):
    await swarm.add_peer(None)
    peers = await swarm.add_peers(*spans, **options)
    client = await swarm.add_client()
    request = client.generate(PROMPT, max_new_tokens=tokens)
    await request.until(tokens=5)
    return peers, client, request


def assert_nobody_was_blamed(swarm):
    assert not swarm.observer.find("route failed") + swarm.observer.find("leg failed")
    assert not any(peer.sessions.entry._avoid_until for peer in swarm.peers)


@simulated
async def test_a_session_moves_to_a_spare_that_appears_during_the_drain(swarm):
    (first, second), _, request = await streaming(swarm, seconds=0.005, tokens=100)
    swarm.nursery.start_soon(second.span.drain, 20)
    await trio.sleep(1)
    spare = await swarm.add_peer((3, 6))
    assert await second.span.drain(1)
    await request.assert_reference()
    assert [[leg.peer for leg in route.legs] for route in request.routes] == [
        [first.name, second.name],
        [first.name, spare.name],
    ]
    assert first.engine.computed == 3 * (len(PROMPT) + 99)
    assert_nobody_was_blamed(swarm)
    await swarm.assert_clean()


@simulated
async def test_without_a_spare_a_session_grows_and_finishes_while_new_ones_are_turned_away(swarm):
    await swarm.add_peer(None)
    peer = await swarm.add_peer((0, 6), max_length=len(PROMPT) + limits.FIRST_RESERVATION_TOKENS + 9)
    client = await swarm.add_client()
    request = client.generate(PROMPT)
    await request.until(tokens=5)
    assert not await peer.span.drain(0.1)
    latecomer = client.generate([2], max_new_tokens=2)
    assert await peer.span.drain(20)
    await request.end()
    assert (request.ids, len(request.routes)) == (request.expected(peer.max_length)[0], 1)
    assert not latecomer.routes
    peer.span.reopen()
    await latecomer.assert_reference()
    assert_nobody_was_blamed(swarm)


@simulated
async def test_a_session_keeps_its_place_while_the_spare_is_full(swarm):
    (leaving, spare), client, request = await streaming(swarm, [(0, 6)] * 2, 100, seconds=0.02)
    leaving, spare = (leaving, spare) if swarm.holder(request, 0) is leaving else (spare, leaving)
    hog = Dialogue(client.entries)
    await client.generate(None, dialogue=hog, fields={"max_length": 1000}, max_new_tokens=0).end()
    assert not await leaving.span.drain(4)
    assert len(request.routes) == 1 and request.longest_pause < 0.2
    client.spawn(hog.release)
    assert await leaving.span.drain(4)
    await request.assert_reference()
    assert swarm.holder(request, 0) is spare
    assert_nobody_was_blamed(swarm)
    await swarm.assert_clean()


@simulated
async def test_an_idle_session_gives_up_its_reservation_only_once_others_hold_the_blocks(swarm):
    first, second = await swarm.add_peers(*HALVES)
    client = await swarm.add_client()
    session = {"dialogue": Dialogue(client.entries), "max_new_tokens": 3}
    fields = {"session": "idle", "max_length": 100}
    call = await client.generate(PROMPT, fields=fields, **session).end()
    assert not await second.span.drain(2)
    await client.generate(None, fields=fields | {"history": PROMPT + call.ids}, **session).assert_reference()
    await swarm.add_peer((3, 6))
    assert await second.span.drain(2)
    assert first.span.ledger.reserved_bytes
    await client.generate(None, fields=fields | {"history": PROMPT + call.ids}, **session).assert_reference()
    assert_nobody_was_blamed(swarm)


@simulated
async def test_the_only_entry_waits_for_its_calls(swarm):
    peer = await swarm.add_peer((0, 6))
    request = (await swarm.add_client()).generate(PROMPT, max_new_tokens=100)
    await request.until(tokens=1)
    assert not await peer.sessions.drain(0.1)
    assert await peer.sessions.drain(20)
    await request.assert_reference()


@simulated
async def test_restarting_every_peer_in_turn_under_load_changes_no_token(swarm):
    peers = await swarm.add_peers(*HALVES * 2, seconds=0.004)
    client = await swarm.add_client()
    restarted = trio.Event()

    async def use(seed):
        while not restarted.is_set():
            await client.generate(PROMPT, max_new_tokens=30, seed=seed).assert_reference()

    async with trio.open_nursery() as users:
        for seed in range(3):
            users.start_soon(use, seed)
        for peer in peers:
            await trio.sleep(0.5)
            assert await peer.span.drain(2) and await peer.sessions.drain(0)
            peer.stop()
            await peer.start()
        restarted.set()
    assert swarm.observer.find("session started", resumed=True)
    await swarm.assert_clean()


@simulated
async def test_a_cut_moves_one_call_and_troubles_no_other(swarm):
    _, client, bystander = await streaming(swarm, [*HALVES, (3, 6)], tokens=60)
    for block, moves in [(4, True), (0, False)]:
        request = client.generate(PROMPT, max_new_tokens=9, fields={"cut": RehearsedFailure(block, after=4)})
        await request.assert_reference()
        before, after = (route.legs[block // 3].peer for route in request.routes)
        assert (before != after) == moves
    await bystander.assert_reference()
    assert len(bystander.routes) == 1 and not swarm.peers[0].sessions.entry._avoid_until
    refused = await client.generate(PROMPT, fields={"cut": RehearsedFailure(6, after=1)}).end()
    assert refused.code == "invalid_request"
    await swarm.assert_clean()


@simulated
async def test_a_cut_fires_once_wherever_the_client_resumes(swarm):
    await swarm.add_peers(None, None, None, (0, 6), seconds=0.01)
    request = (await swarm.add_client()).generate(
        PROMPT, max_new_tokens=30, fields={"cut": RehearsedFailure(0, after=10)}
    )
    for tokens in (5, 15):
        await request.until(tokens=tokens)
        entry = swarm.observer.find("session started")[-1][1]
        next(peer for peer in swarm.peers if peer.name == entry).kill()
    await request.assert_reference()
    cuts = swarm.observer.find("route failed")
    assert len(cuts) == 1 and request.times[9] <= cuts[0][0] < request.times[10]
