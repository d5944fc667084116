"""A connection without links closes, and never takes a new link with it."""

import pytest
import trio

from peerd.protocol import limits
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.links import Mailbox, ask
from peerd.protocol.wire.messages import Confirmed, Ping
from tests.simulation.swarm import Machine, simulated

IDLE_SECONDS = limits.IDLE_TICKS * limits.IDLE_TICK_SECONDS


class Echo(Machine):
    async def boot(self, services):
        def accept(link):
            link.send(Confirmed())
            return Mailbox()

        services.enter_context(self.network.serve("echo", accept))

    async def ping(self, other):
        await ask(self.network, Contact(other.name), "echo", Ping(), Confirmed)


async def echoes(swarm):
    swarm.peers += [await Echo(swarm, name).start() for name in "ab"]
    swarm.internet.delays["a"] = 0.4
    return swarm.peers


@pytest.mark.parametrize("asker", [0, 1])
@simulated
async def test_a_link_opened_while_an_idle_connection_closes_still_works(swarm, asker):
    pair = await echoes(swarm)
    for thirds in range(-34, -22):  # its first tick is a short one
        await pair[0].ping(pair[1])
        await trio.sleep(IDLE_SECONDS + thirds / 3)
        await pair[asker].ping(pair[1 - asker])
        await trio.sleep(IDLE_SECONDS + 5)
        assert not swarm.internet.pipes


@simulated
async def test_no_link_is_opened_on_the_connection_of_a_probe(swarm):
    first, second = await echoes(swarm)
    await first.network.probe(Contact(second.name))
    await trio.sleep(0.1)
    await second.ping(first)
