"""Two processes with one identity, as a copied state folder makes."""

import pytest
import trio

from tests.simulation.crowd import Member, disagreements, gather
from tests.simulation.swarm import simulated


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize("head_start", [1, 20])
@simulated
async def test_the_younger_twin_yields_at_once_and_the_elder_stays(swarm, size, head_start):
    inviter, *_, elder = await gather(swarm, size)
    await trio.sleep(head_start)
    twin = Member(swarm, [inviter.world.contact])
    twin.name = elder.name
    twin.launch()
    swarm.internet.transports[elder.name] = elder.transport
    await trio.sleep(2)
    yielded = twin.dht.yielded.is_set()
    twin.stop()
    await trio.sleep(10)
    assert yielded and not elder.dht.yielded.is_set()
    assert await disagreements(swarm) == []


@simulated
async def test_a_peer_that_restarts_over_and_over_never_takes_itself_for_a_twin(swarm):
    *_, sleeper, restless = await gather(swarm, 4)
    sleeper.freeze()  # it will bring an old run's record back
    for turn in range(12):
        (restless.kill if turn % 2 else restless.stop)()
        await restless.start()
        if turn == 8:
            sleeper.thaw()
        await trio.sleep(swarm.random.choice([0.1, 1, 15]))
        assert not restless.dht.yielded.is_set()
