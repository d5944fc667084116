"""The examiner. For `swarmctl doctor`, it dials other peers afresh, and has them do the same."""

from collections.abc import Sequence
from contextlib import suppress

import trio

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.doctor.examination import (
    EXAMINER_SERVICE,
    DialPeers,
    DialReport,
    Examination,
    Examine,
    UnusedGpu,
    contact_of,
    neighbours,
)
from peerd.protocol.errors import Busy, SwarmError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.models import seen_from
from peerd.protocol.requests.events import Error
from peerd.protocol.wire.dialling import dial_all
from peerd.protocol.wire.links import Link, Mailbox, ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetStatus, LinkLost, StatusReport, View, Watch


class Examiner:
    def __init__(self, world: World, catalogue: Catalogue, unused_gpus: Sequence[UnusedGpu]) -> None:
        self._world = world
        self._catalogue = catalogue
        self._unused_gpus = list(unused_gpus)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        mailbox = Mailbox()
        with self._world.network.serve(EXAMINER_SERVICE, lambda _: mailbox):
            async with trio.open_nursery() as nursery:
                task_status.started()
                while True:
                    link, message = await mailbox.receive()
                    match message:
                        case Examine() | DialPeers() if len(nursery.child_tasks) < limits.EXAMINATIONS:
                            nursery.start_soon(self._answer, link, message)
                        case Examine() | DialPeers():
                            link.send(Error.of(Busy("too many examinations are under way; try again")))
                        case LinkLost():
                            pass
                        case _:
                            link.close(f"an examiner does not take {type(message).__name__}")

    async def _answer(self, link: Link, question: Examine | DialPeers) -> None:
        network = self._world.network
        if isinstance(question, DialPeers):
            dials = await dial_all(network, question.contacts)
            link.send(DialReport(dials, list(network.refusals), self._unused_gpus))
            return
        try:
            link.send(await self._examine())
        except SwarmError as error:
            link.send(Error.of(error))

    async def _examine(self) -> Examination:
        network, own = self._world.network, self._world.contact
        status = (await ask(network, own, DHT_SERVICE, GetStatus(), StatusReport)).status
        live = (await ask(network, own, DHT_SERVICE, Watch(), View)).live
        # Others may still reach a peer that is silent here.
        silent = {peer.id: contact_of(peer) for peer in status.gone if peer.state == "silent"}
        contacts = silent | {record.peer: record.contact for record in live}
        ring = [contacts[peer] for peer in sorted(contacts)]
        reports: dict[str, DialReport] = {}

        async def consult(contact: Contact) -> None:
            with suppress(SwarmError):  # such as a peer that is still starting
                question = DialPeers(neighbours(contact.peer, ring))
                reports[contact.peer] = await ask(network, contact, EXAMINER_SERVICE, question, DialReport)

        with trio.move_on_after(2 * limits.EXAMINATION_SECONDS):
            async with trio.open_nursery() as nursery:
                for record in live:
                    nursery.start_soon(consult, record.contact)
        return Examination(status, seen_from(self._catalogue.served[0], live), reports)
