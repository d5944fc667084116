"""Dials several peers at once, for peers and clients alike."""

from collections.abc import Callable, Sequence

import trio

from peerd.protocol import limits
from peerd.protocol.doctor.examination import Dial
from peerd.protocol.errors import SwarmError, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.invite import most_telling
from peerd.protocol.membership.keys import OUTDATED
from peerd.protocol.wire.links import Network, ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetSwarm, SwarmInfo

_HEAD_START_SECONDS = 0.5


async def dial_all(network: Network, contacts: Sequence[Contact]) -> list[Dial]:
    dials = [Dial(contact.peer, "the handshake did not end in time") for contact in contacts]

    async def dial(index: int, contact: Contact) -> None:
        try:
            await network.probe(contact)
            dials[index] = Dial(contact.peer)
        except Unreachable as error:
            dials[index] = Dial(contact.peer, error.message)

    with trio.move_on_after(limits.EXAMINATION_SECONDS):
        async with trio.open_nursery() as nursery:
            for index, contact in enumerate(contacts):
                nursery.start_soon(dial, index, contact)
    return dials


async def ask_for_swarm(
    network: Network, contacts: Sequence[Contact], lost: Callable[[str], None] = lambda _: None
) -> SwarmInfo:
    """From the earliest of `contacts` that answers. The dead ones are waited for together, not in turn."""
    outcomes: dict[int, SwarmInfo | SwarmError] = {}
    ended = [trio.Event() for _ in contacts]

    async def ask_one(index: int) -> None:
        if index:
            with trio.move_on_after(_HEAD_START_SECONDS):
                await ended[0].wait()
            if isinstance(outcomes.get(0), SwarmInfo):
                return
        try:
            outcomes[index] = await ask(network, contacts[index], DHT_SERVICE, GetSwarm(), SwarmInfo)
        except SwarmError as failure:
            outcomes[index] = failure
            lost(contacts[index].peer)
        ended[index].set()

    failures = []
    async with trio.open_nursery() as nursery:
        for index in range(len(contacts)):
            nursery.start_soon(ask_one, index)
        for index in range(len(contacts)):
            await ended[index].wait()
            if isinstance(outcome := outcomes[index], SwarmInfo):
                nursery.cancel_scope.cancel()
                return outcome
            failures.append(outcome)
            if outcome.message == OUTDATED:  # a later one that still took the key might be the removed peer
                failures = [outcome]
                nursery.cancel_scope.cancel()
                break
    raise most_telling(failures)
