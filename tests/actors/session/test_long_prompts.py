"""A long prompt keeps every machine busy, idle ones included."""

import trio

from tests.simulation.swarm import simulated

WHOLE = (0, 6)


async def read(client, first, tokens=1200):
    request = client.generate([first] + [2, 3] * (tokens // 2), max_new_tokens=4)
    await request.assert_reference()
    return request


def seconds(request):
    return request.times[0] - request.started


def legs(request):
    return [(leg.peer, leg.start, leg.end) for leg in request.routes[-1].legs]


@simulated
async def test_an_idle_machine_nearly_halves_a_prompt_and_the_next_turn_finds_it_cached(swarm):
    await swarm.add_peer(WHOLE, tokens=4000)
    client = await swarm.add_client()
    alone = await read(client, 4)
    await swarm.add_peer(WHOLE, tokens=4000)
    shared = await read(client, 5)
    assert seconds(alone) / seconds(shared) > 1.87  # whole steps would give 1.81
    again = client.generate([*shared.message.prompt, *shared.ids, *[6] * 200], max_new_tokens=4)
    await again.assert_reference()
    assert legs(again) == legs(shared) and again.ending.cached_tokens > 1200
    assert len(legs(await read(client, 7, tokens=20))) == 1


@simulated
async def test_a_busy_machine_is_left_alone_and_a_lost_helper_changes_no_token(swarm):
    _, helper = await swarm.add_peers(WHOLE, WHOLE, tokens=4000)
    client = await swarm.add_client()
    stream = client.generate([2], max_new_tokens=2000)
    await stream.until(tokens=1)
    assert len(legs(await read(client, 4, tokens=400))) == 1
    stream.dialogue.cancel()
    await stream.end()
    request = client.generate([5] * 1200, max_new_tokens=4)
    await request.until(progress=5)
    assert len(legs(request)) == 2
    helper.kill()
    await request.assert_reference()
    await swarm.assert_clean()


@simulated
async def test_a_link_that_held_a_prompt_up_is_not_given_the_next(swarm):
    peers = await swarm.add_peers(WHOLE, WHOLE, tokens=4000, width=256)
    swarm.internet.rates = dict.fromkeys((peer.name for peer in peers), 100e3)
    client = await swarm.add_client()
    await read(client, 6, tokens=400)  # until the legs are measured, they may be what is slow
    await trio.sleep(3)
    first, second = await read(client, 4, tokens=600), await read(client, 5, tokens=600)
    assert (len(legs(first)), len(legs(second))) == (2, 1) and seconds(second) < seconds(first)
