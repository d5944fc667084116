"""Memory is promised before it is used, in a fair order, or refused with the numbers."""

import pytest
import trio

from peerd.client.dialogue import Dialogue
from peerd.protocol import limits
from tests.simulation.fake_model import MODEL, SHAPE
from tests.simulation.swarm import simulated

HALVES = [(0, 3), (3, 6)]


async def hold(client, tokens):
    """Opens a session that keeps a reservation."""
    dialogue = Dialogue(client.entries)
    request = await client.generate(
        None, dialogue=dialogue, fields={"max_length": tokens}, max_new_tokens=0
    ).end()
    assert request.code == "done", request.ending
    return dialogue


@simulated
async def test_reservations_follow_max_length_and_last_between_calls(swarm):
    peers = await swarm.add_peers(*HALVES)
    client = await swarm.add_client()
    small, large = await hold(client, 10), await hold(client, 300)
    assert [(p.legs, p.cache_reserved_bytes) for p in (await client.status()).peers] == [
        (0, SHAPE.size(3, 310))
    ] * 2
    over = await client.generate([2] * 8, dialogue=small, fields={"max_length": 10}, max_new_tokens=3).end()
    assert (over.code, over.ending.closed) == ("too_long", [])
    assert "(11) is over this session's max_length of 10" in over.ending.message
    await large.release()
    assert [peer.span.ledger.reserved_bytes for peer in peers] == [SHAPE.size(3, 10)] * 2
    await small.release()
    await swarm.assert_clean()


@pytest.mark.parametrize(
    ("entry", "holder", "tokens", "words"),
    [
        ({}, {"tokens": 9000}, MODEL.context, ["4097", "context of 4096"]),
        ({"max_length": 50}, {}, 50, ["51", "limit of 50", "--max-length"]),
        ({}, {"max_length": 60}, 60, ["61", "limit of 60", "--max-length"]),
        ({}, {"tokens": 70}, 70, ["71", "the 70 tokens", "--attn-cache-size"]),
    ],
)
@simulated
async def test_what_can_never_fit_is_refused_at_once_by_an_idle_swarm(swarm, entry, holder, tokens, words):
    await swarm.add_peer(None, **entry)
    peers = await swarm.add_peers(*HALVES, **holder)
    client = await swarm.add_client()
    for request in [client.generate([2], max_new_tokens=tokens) for _ in range(3)]:
        await request.end()
        assert request.code == "too_long"
        assert all(word in request.ending.message for word in words), request.ending.message
        assert request.ended - request.started < 0.01
    assert peers[0].engine.batches == []
    await client.generate([2] * (tokens - 1), max_new_tokens=1).assert_reference()


@simulated
async def test_a_request_without_a_limit_doubles_its_reservation_up_to_the_capacity(swarm):
    (peer,) = await swarm.add_peers((0, 6), tokens=700)
    request = await (await swarm.add_client()).generate([2] * 4).end()
    assert (request.ids, request.ending.text, request.ending.finish_reason) == request.expected(700)
    assert [fields["reserved_tokens"] for *_, fields in swarm.observer.find("leg opened")] == [260, 520, 700]
    assert (len(request.routes), peer.engine.computed) == (1, 6 * 699)


@simulated
async def test_three_times_the_capacity_is_served_in_arrival_order(swarm):
    await swarm.add_peers(*HALVES, tokens=100)
    client = await swarm.add_client()
    requests = []
    for tokens in [40, 40, 90, 10, 40, 10, 70]:
        requests.append(client.generate([2], max_new_tokens=tokens))
        await trio.sleep(0.01)
    for request in requests:
        await request.assert_reference()
    admitted = [fields["session"] for *_, fields in swarm.observer.find("route opened")]
    assert admitted == [request.message.session for request in requests]
    await swarm.assert_clean()


@simulated
async def test_entries_that_compete_for_one_cache_all_get_through(swarm):
    peers = await swarm.add_peers(*HALVES, tokens=50)
    swarm.internet.delays[peers[0].name] = 0.01
    clients = [await swarm.add_client(peer) for peer in peers]
    for request in [client.generate([2], max_new_tokens=40) for client in clients * 3]:
        await request.assert_reference()


@simulated
async def test_a_busy_peer_is_passed_over_for_one_with_room(swarm):
    await swarm.add_peers(None, None, (0, 6), (0, 6), tokens=50)
    await hold(await swarm.add_client(swarm.peers[0]), 50)
    request = (await swarm.add_client(swarm.peers[1])).generate([2], max_new_tokens=1)
    await request.assert_reference()
    assert request.ended - request.started < 0.02


@simulated
async def test_a_waiting_request_holds_nothing_and_ends_in_busy(swarm):
    roomy = await swarm.add_peer((0, 3))
    await swarm.add_peer((3, 6), tokens=50)
    client = await swarm.add_client()
    await hold(client, 50)
    request = client.generate([2], max_new_tokens=1)
    await trio.sleep(1)
    assert roomy.span.ledger.reserved_bytes == SHAPE.size(3, 50)
    await request.end()
    assert (request.code, request.ending.closed) == ("busy", [])
    assert request.ended - request.started == pytest.approx(limits.QUEUE_SECONDS, abs=1)


@simulated
async def test_a_full_queue_refuses_at_once_and_a_cancel_in_it_costs_no_compute(swarm):
    (peer,) = await swarm.add_peers((0, 6), tokens=50)
    client = await swarm.add_client()
    holder = await hold(client, 50)
    queued = [client.generate([2], max_new_tokens=1) for _ in range(limits.QUEUED_SESSIONS)]
    await trio.sleep(0.1)
    refused = await client.generate([2], max_new_tokens=1).end()
    assert refused.code == "busy"
    assert refused.ended - refused.started < 0.01
    for request in queued:
        request.dialogue.cancel()
    assert {(await request.end()).code for request in queued} == {"cancelled"}
    await holder.release()
    await swarm.assert_clean()
    assert peer.engine.batches == []


@simulated
async def test_a_recovering_session_goes_before_those_that_were_already_waiting(swarm):
    await swarm.add_peers(None, (0, 6), (0, 6), tokens=50)
    client = await swarm.add_client()
    holder = await hold(client, 50)
    recovering = client.generate([2], max_new_tokens=40)
    await recovering.until(tokens=2)
    waiting = client.generate([3], max_new_tokens=40)
    await trio.sleep(0.05)
    swarm.holder(recovering, 0).kill()
    await trio.sleep(1)
    await holder.release()
    await recovering.assert_reference()
    await waiting.assert_reference()
    assert recovering.ended < waiting.times[0]


@simulated
async def test_a_session_that_loses_its_only_roomy_holder_waits_for_it_and_does_not_blame_the_caller(swarm):
    await swarm.add_peer((0, 6), tokens=50)
    roomy = await swarm.add_peer((0, 6))
    client = await swarm.add_client()
    call = {"dialogue": await hold(client, 500), "fields": {"max_length": 500}, "max_new_tokens": 1}
    roomy.kill()
    await trio.sleep(0.1)
    request = client.generate([2], **call)
    await trio.sleep(2)
    await roomy.start()
    await request.assert_reference()


@simulated
async def test_a_request_without_a_limit_goes_on_in_a_smaller_spare(swarm):
    await swarm.add_peer(None)
    roomy = await swarm.add_peer((0, 6))
    request = (await swarm.add_client()).generate([2])
    await request.until(tokens=270)
    await swarm.add_peer((0, 6), tokens=450)
    roomy.kill()
    await request.end()
    assert (request.code, request.ids) == ("no_route", request.expected(450)[0])
