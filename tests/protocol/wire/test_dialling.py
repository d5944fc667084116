import pytest
import trio

from peerd.protocol.errors import Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.keys import OUTDATED
from peerd.protocol.model import Manifest
from peerd.protocol.wire.dialling import ask_for_swarm
from peerd.protocol.wire.messages import SwarmInfo


@pytest.fixture
def first_of(monkeypatch):
    """Each peer is given as the virtual seconds that it takes, and why it then fails, if it does."""

    async def run(*peers):
        asked, lost = [], []

        async def ask(network, contact, *_):
            asked.append(int(contact.peer))
            seconds, failure = peers[int(contact.peer)]
            await trio.sleep(seconds)
            if failure:
                raise Unreachable(failure)
            return SwarmInfo(Manifest(contact.peer, None, {}), [])

        monkeypatch.setattr("peerd.protocol.wire.dialling.ask", ask)
        swarm = await ask_for_swarm(None, [Contact(str(n)) for n in range(len(peers))], lost.append)
        return int(swarm.manifest.name), sorted(asked), sorted(lost)

    return run


async def test_an_issuer_that_answers_is_preferred_and_spares_the_others_a_dial(first_of, autojump_clock):
    assert await first_of((0.1, None), (0, None)) == (0, [0], [])
    assert await first_of((2, None), (0, None)) == (0, [0, 1], [])


async def test_dead_members_are_waited_for_together(first_of, autojump_clock):
    started = trio.current_time()
    answering, _, lost = await first_of(*[(3, "no answer")] * 3, (0.1, None), (100, None))
    assert (answering, lost, trio.current_time() - started) == (3, ["0", "1", "2"], 3.5)


async def test_a_refused_key_is_reported_before_an_absent_issuer(first_of):
    with pytest.raises(Unreachable, match="key"):
        await first_of((0, "nothing listens"), (0, "it does not share this swarm's key"))


async def test_an_outdated_invite_is_not_tried_at_later_members(first_of):
    with pytest.raises(Unreachable, match="key was changed"):
        await first_of((0, "nothing listens"), (0, OUTDATED), (0, None))
