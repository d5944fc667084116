"""Routes follow speed, load and cached prefixes."""

import trio

from tests.simulation.swarm import simulated

WHOLE = (0, 6)
RECORDS_SECONDS = 14  # for figures to reach every entry


async def one_stream(swarm, client, prompt=(2,), **options):
    request = client.generate(list(prompt), **{"max_new_tokens": 20} | options)
    await request.assert_reference()
    return request


@simulated
async def test_a_spare_adds_throughput(swarm):
    await swarm.add_peer(None)
    client, seconds = await swarm.add_client(), []
    for _ in range(2):
        await swarm.add_peer(WHOLE, overhead=0.002)
        started = trio.current_time()
        for request in [client.generate([2 + n], max_new_tokens=20, seed=len(seconds)) for n in range(8)]:
            await request.assert_reference()
        seconds.append(trio.current_time() - started)
    assert seconds[0] / seconds[1] > 1.6


@simulated
async def test_a_slower_joiner_never_slows_a_lone_stream(swarm):
    await swarm.add_peer(None)
    fast = await swarm.add_peer(WHOLE)
    client = await swarm.add_client()
    await one_stream(swarm, client)
    await swarm.add_peer(WHOLE, seconds=0.0012)
    for seed in range(6):  # long enough for records to count the stream before
        request = await one_stream(swarm, client, seed=seed, max_new_tokens=150)
        assert swarm.holder(request, 0) is fast


@simulated
async def test_a_lone_stream_takes_the_fastest_holder_of_each_block(swarm):
    await swarm.add_peer(None)
    slow, fast = await swarm.add_peer(WHOLE, seconds=0.01), await swarm.add_peer((2, 5))
    client = await swarm.add_client()
    for request in [client.generate([2 + n], max_new_tokens=3 + 3 * n) for n in range(2)]:
        await request.end()
    await trio.sleep(RECORDS_SECONDS)
    legs = (await one_stream(swarm, client)).routes[0].legs
    assert [(leg.peer, leg.start) for leg in legs] == [(slow.name, 0), (fast.name, 2), (slow.name, 5)]


@simulated
async def test_an_entry_steers_clear_of_another_entrys_load(swarm):
    first, second, *_ = await swarm.add_peers(None, None, WHOLE, WHOLE, seconds=0.02)
    client = await swarm.add_client(second)
    running = (await swarm.add_client(first)).generate([2], max_new_tokens=200)
    await trio.sleep(RECORDS_SECONDS)
    assert swarm.holder(await one_stream(swarm, client), 0) is not swarm.holder(running, 0)


@simulated
async def test_a_chats_next_turn_returns_to_its_prefix_though_that_peer_is_busier(swarm):
    await swarm.add_peers(None, WHOLE, WHOLE)
    client, chat = await swarm.add_client(), [2, 3, 4] * 100
    bystander = client.generate([5], max_new_tokens=2)
    await bystander.until(routes=1)
    turn = await one_stream(swarm, client, chat)
    others = [client.generate([6 + n], max_new_tokens=60) for n in range(3)]
    for other in others:
        await other.until(tokens=1)
    home = swarm.holder(turn, 0)
    while sum(swarm.holder(other, 0) is home for other in others if not other.ending) < 2:
        others.append(client.generate([3], max_new_tokens=60))
        await others[-1].until(tokens=1)
    next(other for other in others if swarm.holder(other, 0) is not home).dialogue.cancel()
    await trio.sleep(0.05)
    again = await one_stream(swarm, client, [*chat, *turn.ids, 5])
    assert swarm.holder(again, 0) is home and again.ending.cached_tokens > len(chat)


@simulated
async def test_peers_that_cannot_be_dialled_are_relayed_from_the_start_and_cannot_use_each_other(swarm):
    entry = await swarm.add_peer(None)
    swarm.internet.filtered |= {"peer1", "peer2"}
    first, _ = await swarm.add_peers((0, 3), (3, 6))
    await trio.sleep(RECORDS_SECONDS)
    assert len((await one_stream(swarm, await swarm.add_client(entry))).routes) == 1
    assert not swarm.observer.find("route failed")
    swarm.internet.filtered.remove(first.name)  # for a client on the same side of its firewall
    refused = await (await swarm.add_client(first)).generate([2]).end()
    assert refused.code == "no_route" and "accepts connections" in refused.ending.message
