"""Two models in one swarm, and followers that move between them."""

import pytest
import trio
from msgspec.structs import replace

from peerd.client.dialogue import Dialogue
from peerd.protocol import limits
from peerd.protocol.membership.records import DefaultModel
from peerd.protocol.requests.events import Done
from peerd.protocol.requests.options import Options
from peerd.protocol.wire import links
from peerd.protocol.wire.links import Mailbox
from peerd.protocol.wire.messages import DHT_SERVICE, SESSION_SERVICE, Accepted, Generate, GetSwarm, SwarmInfo
from tests.simulation.several_models import FIRST, SALTS, SECOND, Member, add_members
from tests.simulation.swarm import simulated

PROMPT = [2, 3, 4]


def ask(client, model=None, tokens=20):
    dialogue = Dialogue(client.entries)
    dialogue.model = model
    return client.generate(PROMPT, dialogue=dialogue, max_new_tokens=tokens)


async def answered_by(request):
    await request.end()
    request.dialogue.close()
    assert isinstance(request.ending, Done), request.ending
    [model] = [model for model, salt in SALTS.items() if request.ids == request.expected(adapter=salt)[0]]
    return model


@simulated
async def test_any_entry_answers_for_either_model_as_soon_as_it_is_ready(swarm):
    peers = await add_members(swarm, 3, 3, model=FIRST) + await add_members(swarm, 6, model=SECOND)
    for peer in peers:
        client = await swarm.add_client(peer)
        assert [await answered_by(ask(client, model)) for model in (SECOND, FIRST, None)] == [
            SECOND,
            FIRST,
            FIRST,
        ]
        status = await client.status()
        assert (status.models, status.ready) == (["fake", "other"], True)
        assert status.single_losses == ["peer0", "peer1"]
    await swarm.assert_clean()


@simulated
async def test_followers_move_and_come_back_with_no_request_lost(swarm):
    peers = await add_members(swarm, 2, 2, 2)
    clients = [await swarm.add_client(peer) for peer in peers]
    requests = []

    async def keep_asking(seconds):
        for number in range(2 * seconds):
            requests.append(ask(clients[number % 3]))
            await trio.sleep(0.5)

    # It outlasts a drain, and outgrows its first reservation.
    long = ask(clients[1], tokens=int(2 * limits.DRAIN_SECONDS / 0.06))
    await long.until(tokens=1)
    peers[0].serve(SECOND)
    await keep_asking(6)
    assert await answered_by(long) == FIRST and len(long.routes) == 1
    await keep_asking(10)
    peers[2].serve(FIRST)
    await keep_asking(15)
    models = [await answered_by(request) for request in requests]
    assert (models[0], models[15], models[-1]) == (SECOND, SECOND, FIRST)
    assert [peer.held for peer in peers] == [[FIRST, SECOND, FIRST]] * 3
    await swarm.assert_clean(after=5)


@simulated
async def test_a_resumed_request_keeps_the_model_that_it_began_with(swarm):
    await add_members(swarm, 6, model=FIRST)
    [other] = await add_members(swarm, 6, model=SECOND)
    [entry] = await add_members(swarm, 1, model=SECOND)
    request = ask(await swarm.add_client(entry), tokens=200)
    await request.until(tokens=5)
    other.serve(SECOND)
    await request.until(tokens=100)
    entry.kill()
    assert await answered_by(request) == FIRST


@simulated
async def test_a_follower_that_was_away_loads_only_the_new_model(swarm):
    present, away = await add_members(swarm, 6, 6)
    away.stop()
    present.serve(SECOND)
    await trio.sleep(20)
    await away.start()
    assert away.held == [FIRST, SECOND]


@simulated
async def test_choices_made_at_once_end_in_one_model(swarm):
    peers = await add_members(swarm, 3, 3)
    peers[0].serve(SECOND)
    peers[1].serve(FIRST)
    await trio.sleep(30)
    assert {peer.model for peer in peers} == {max(FIRST, SECOND)}
    assert await answered_by(ask(await swarm.add_client())) == max(FIRST, SECOND)


@simulated
async def test_a_load_is_given_up_when_its_model_is_no_longer_wanted(swarm):
    [peer] = await add_members(swarm, 6)
    peer.loading_seconds = 1000
    peer.serve(SECOND)
    await trio.sleep(20)
    peer.loading_seconds = 1
    peer.serve(FIRST)
    with trio.fail_after(20):
        assert await answered_by(ask(await swarm.add_client())) == FIRST


@simulated
async def test_a_follower_that_cannot_load_says_why_and_follows_the_next_choice(swarm):
    [peer] = await add_members(swarm, 6)
    client = await swarm.add_client()
    peer.unreadable = {0}
    peer.serve(SECOND)
    with trio.fail_after(30):
        assert (await ask(client).end()).code == "no_route"
    assert peer.catalogue.state.problem == "a file is damaged"
    peer.unreadable = set()
    peer.serve(SECOND)
    assert await answered_by(ask(client)) == SECOND and not peer.catalogue.state.problem


@simulated
async def test_an_entry_that_cannot_open_the_new_model_keeps_nobody_waiting_for_long(swarm):
    [broken], [follower] = await add_members(swarm, 1, model=FIRST), await add_members(swarm, 6)
    broken.unopenable = {SECOND}
    follower.serve(SECOND)
    with trio.fail_after(60):
        assert await answered_by(ask(await swarm.add_client(follower))) == SECOND
    assert await answered_by(ask(await swarm.add_client(broken), SECOND)) == SECOND  # at the other entry


@simulated
async def test_a_peer_that_cannot_open_the_default_passes_no_other_off_as_it(swarm):
    default, other = sorted([FIRST, SECOND])  # so that the other would win a tie
    swarm.peers += [Member(swarm, "peer0", 6, default), Member(swarm, "peer1", 6, other)]
    founder, stuck = swarm.peers
    founder.default = stuck.default = DefaultModel(0, default)
    stuck.unopenable = {default}
    for peer in (founder, stuck):
        await peer.start()
    client = await swarm.add_client(stuck)
    assert await answered_by(ask(client)) == default  # at the other entry
    told = await links.ask(client.network, stuck.world.contact, DHT_SERVICE, GetSwarm(), SwarmInfo)
    assert told.default < founder.default


@simulated
async def test_a_follower_that_restarts_with_a_model_that_it_cannot_load_stays_an_entry_and_retries(swarm):
    _, peer = await add_members(swarm, 6, 6)
    peer.serve(SECOND)
    await trio.sleep(20)
    peer.stop()
    peer.unreadable = set(range(6))
    await peer.start()
    assert await answered_by(ask(await swarm.add_client(peer))) == SECOND and peer.catalogue.state.problem
    peer.unreadable = set()
    await trio.sleep(310)
    assert peer.blocks and not peer.catalogue.state.problem


@simulated
async def test_a_client_leaves_an_entry_that_does_not_say_which_model_answers(swarm):
    [older], [_] = await add_members(swarm, 6, model=FIRST), await add_members(swarm, 6, model=SECOND)
    start_call = older.sessions._start_call

    def ignoring_the_model(session, request, nursery):
        send = session.link.send
        session.link.send = lambda m: send(replace(m, model=None) if isinstance(m, Accepted) else m)
        start_call(session, replace(request, model=None), nursery)

    older.sessions._start_call = ignoring_the_model
    assert await answered_by(ask(await swarm.add_client(older), SECOND)) == SECOND


@pytest.mark.parametrize("history", [[], PROMPT])
@simulated
async def test_an_older_client_cannot_carry_tokens_over_to_a_new_default(swarm, history):
    [peer] = await add_members(swarm, 6)
    client = await swarm.add_client()
    peer.serve(SECOND)
    link = client.network.open(peer.world.contact, SESSION_SERVICE, mailbox := Mailbox())
    link.send(Generate("old", Options(seed=1), PROMPT, history=history))
    assert ("upgrade it" in getattr((await mailbox.receive())[1], "message", "")) == bool(history)
