"""Every request ends once, in one order, and leaves nothing behind."""

import pytest
import trio

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import SESSION_SERVICE, CancelSession, Confirmed, ListSessions, Sessions
from tests.actors.session.test_admission import hold
from tests.actors.session.test_failover import LONG, SILENCE, THIRDS, streaming
from tests.simulation.swarm import simulated


def closing_order(swarm):
    return [machine for _, machine, _, _ in swarm.observer.find("leg closed")]


async def owner_cancels(peer, session):
    await ask(peer.network, Contact(peer.name), SESSION_SERVICE, CancelSession(session), Confirmed)


@pytest.mark.parametrize("cause", ["done", "cancelled", "deadline_exceeded", "owner"])
@simulated
async def test_legs_close_from_last_to_first_before_the_caller_hears(swarm, cause):
    peers = await swarm.add_peers(*THIRDS)
    swarm.internet.delays |= {peers[1].name: 0.001, peers[2].name: 0.02}
    client = await swarm.add_client()
    request = client.generate([2], max_new_tokens=30, timeout=0.5 if cause == "deadline_exceeded" else None)
    await request.until(tokens=2)
    if cause == "cancelled":
        request.dialogue.cancel()
    elif cause == "owner":
        await owner_cancels(peers[0], request.message.session)
    await request.end()
    assert request.code == ("cancelled" if cause == "owner" else cause)
    assert closing_order(swarm) == [peer.name for peer in reversed(peers)]
    assert [(leg.peer, leg.confirmed) for leg in request.ending.closed] == [
        (p.name, True) for p in reversed(peers)
    ]
    assert [peer.span.ledger.reserved_bytes for peer in peers] == [0, 0, 0]
    await swarm.assert_clean()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@simulated
async def test_a_lost_clients_session_ends_in_the_same_order(swarm, fault):
    peers, _ = await streaming(swarm, prompt=[2], tokens=990)
    getattr(swarm.clients[0], fault)()
    await swarm.assert_clean(after=SILENCE + 0.1)
    assert closing_order(swarm) == [peer.name for peer in reversed(peers)]
    assert swarm.observer.find("session ended", ending="cancelled")


@simulated
async def test_a_stopping_entry_ends_its_sessions_in_the_same_order(swarm):
    peers, _ = await streaming(swarm)
    swarm.clients[0].freeze()  # or it would resume elsewhere
    swarm.peers[0].stop()
    await swarm.peers[0].stopped.wait()
    assert closing_order(swarm) == [peer.name for peer in reversed(peers)]
    assert swarm.leftovers() == []


@simulated
async def test_one_grace_covers_all_legs_that_are_slow_to_answer(swarm):
    await swarm.add_peer(None)
    peers = await swarm.add_peers(*THIRDS)
    request = (await swarm.add_client()).generate(LONG, max_new_tokens=1)
    await request.until(progress=1)
    for peer in peers[1:]:
        peer.seconds = 1
    swarm.internet.delays[peers[0].name] = 0.01
    await trio.sleep(0.3)
    request.dialogue.cancel()
    cancelled_at = trio.current_time()
    await request.end()
    assert limits.ENDING_GRACE_SECONDS - 1 < request.ended - cancelled_at <= limits.ENDING_GRACE_SECONDS
    assert [leg.confirmed for leg in request.ending.closed] == [False, False, True]
    await swarm.assert_clean(after=300)


@simulated
async def test_an_ending_does_not_wait_for_another_sessions_engine_call(swarm):
    peer = await swarm.add_peer((0, 6), seconds=1)
    client = await swarm.add_client()
    await client.generate([2] * 10, max_new_tokens=1).until(routes=1)
    await trio.sleep(1)
    request = client.generate([3], max_new_tokens=1)
    await request.until(routes=1)
    request.dialogue.cancel()
    await request.end()
    assert request.ended - request.started < 0.1
    assert request.ending.closed[0].confirmed
    await trio.sleep(100)
    assert peer.engine.batches == [[10]]


@simulated
async def test_a_cancel_in_a_long_prompt_stops_within_one_chunk(swarm):
    peers = await swarm.add_peers(*THIRDS, tokens=3000)
    request = (await swarm.add_client()).generate(LONG * 5, max_new_tokens=1)
    await request.until(progress=2)
    before = [peer.engine.computed for peer in peers]
    request.dialogue.cancel()
    await request.end()
    await trio.sleep(10)
    assert all(
        p.engine.computed - was <= 2 * limits.STEP_TOKENS for p, was in zip(peers, before, strict=True)
    )


@simulated
async def test_a_deadline_covers_the_wait_for_missing_blocks_and_a_change_of_entry(swarm):
    await swarm.add_peers(None, (0, 3))
    request = (await swarm.add_client()).generate([2], timeout=2)
    await trio.sleep(1)
    swarm.peers[0].kill()
    await request.end()
    assert request.code == "deadline_exceeded"
    assert request.ended - request.started == pytest.approx(2, abs=0.05)


@simulated
async def test_only_a_peers_owner_can_cancel_its_sessions(swarm):
    _, request = await streaming(swarm)
    entry, client = swarm.peers[0], swarm.clients[0]
    (listed,) = (await client.entries.ask(SESSION_SERVICE, ListSessions(), Sessions)).sessions
    assert (listed.id, listed.state, listed.reserved_tokens) == (request.message.session, "generating", 540)
    with pytest.raises(Unreachable):
        await ask(client.network, Contact(entry.name), SESSION_SERVICE, CancelSession(listed.id), Confirmed)
    with pytest.raises(InvalidRequest, match="no session 'other'"):
        await owner_cancels(entry, "other")
    await request.assert_reference()


@simulated
async def test_tasks_links_and_caches_level_off_over_a_thousand_sessions(swarm):
    peers = await swarm.add_peers((0, 3), (3, 6), tokens=100, seconds=0)
    client = await swarm.add_client()

    async def level_after(sessions):
        for _ in range(sessions):
            await client.generate(swarm.random.choices(range(2, 7), k=8), max_new_tokens=1).assert_reference()
        await swarm.assert_clean()
        return trio.lowlevel.current_statistics().tasks_living, [
            (len(p.network.links()), len(p.engine.caches)) for p in peers
        ]

    assert await level_after(50) == await level_after(950)


@simulated
async def test_releasing_a_session_under_a_running_call_cancels_that_call(swarm):
    await swarm.add_peers(*THIRDS)
    client = await swarm.add_client()
    swarm.internet.delays[client.name] = 0.02
    dialogue = await hold(client, 200)
    request = client.generate([2], dialogue=dialogue, fields={"max_length": 200}, max_new_tokens=100)
    await request.until(tokens=3)
    await dialogue.release()
    assert request.code == "cancelled"
    assert request.ids == request.expected()[0][: len(request.ids)]
    await swarm.assert_clean()


@simulated
async def test_the_next_call_hears_that_the_owner_cancelled_an_idle_session(swarm):
    peer = await swarm.add_peer((0, 6))
    client = await swarm.add_client()
    dialogue = await hold(client, 20)
    await owner_cancels(peer, "s0")
    await swarm.assert_clean()
    request = await client.generate([2], dialogue=dialogue, fields={"max_length": 20}).end()
    assert request.code == "cancelled"
