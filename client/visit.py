"""Looks at a swarm from outside, for `swarmctl doctor`. A failure is an observation, not an exception."""

from collections.abc import Sequence

from msgspec.structs import replace

from peerd.client.entries import Entries
from peerd.protocol import limits
from peerd.protocol.doctor.examination import EXAMINER_SERVICE, Examination, Examine, contact_of
from peerd.protocol.doctor.findings import Visit
from peerd.protocol.errors import SwarmError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.dialling import dial_all
from peerd.protocol.wire.links import Network
from peerd.protocol.wire.messages import DHT_SERVICE, GetStatus, GetSwarm, StatusReport, SwarmInfo


async def visit_swarm(network: Network, contacts: Sequence[Contact]) -> Visit:
    visit = Visit(await dial_all(network, contacts))
    answering = [contact for contact, knock in zip(contacts, visit.knocks, strict=True) if not knock.failure]
    if not answering:
        return visit
    entries = Entries(network, answering)
    try:
        swarm = await entries.ask(DHT_SERVICE, GetSwarm(), SwarmInfo)
        entries.learn(swarm.entries)
        status = (await entries.ask(DHT_SERVICE, GetStatus(), StatusReport)).status
        visit = replace(visit, manifest=swarm.manifest, others=swarm.others, status=status)
        examination = await entries.ask(EXAMINER_SERVICE, Examine(), Examination)
    except SwarmError as error:
        return replace(visit, failure=error.message)
    knocked = {contact.peer for contact in contacts}
    others = [contact_of(peer) for peer in examination.status.peers if peer.id not in knocked]
    dials = await dial_all(network, others[: limits.ENTRIES_OFFERED])
    return replace(visit, status=examination.status, examination=examination, dials=dials)
