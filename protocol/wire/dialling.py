"""Dials several peers at once, for peers and clients alike."""

from collections.abc import Sequence

import trio

from peerd.protocol import limits
from peerd.protocol.doctor.examination import Dial
from peerd.protocol.errors import Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.links import Network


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
