"""Gives the peer of a copied state folder an identity of its own, so that it does not displace the first."""

from collections.abc import Sequence
from contextlib import suppress

import trio
from structlog.typing import FilteringBoundLogger

from peerd.daemon.state.folder import Membership, StateFolder
from peerd.network.identity import new_secret, peer_id
from peerd.network.p2p import open_transport
from peerd.network.switchboard import open_switchboard
from peerd.protocol import limits
from peerd.protocol.errors import SetupError, SwarmError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.links import Network, ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetSwarm, SwarmInfo


async def part_from_twin(folder: StateFolder, swarm: Membership, log: FilteringBoundLogger) -> list[Contact]:
    """Returns the running peer that has this folder's identity, if any. Call it before listening.

    It asks as a stranger, since the swarm would take any word under the shared id for the twin's.
    """
    twin = Contact(peer_id(folder.state.secret), folder.state.addresses)
    async with open_transport(new_secret(), swarm.key) as node, open_switchboard(node) as network:
        if not twin.addresses:  # an earlier release wrote the folder
            twin = await _look_up(network, twin, swarm.contacts)
        try:
            await network.probe(twin)
        except SwarmError:
            return []
    folder.renew_identity()
    log.warning(
        "the state folder is a copy of a running peer's, so this peer takes a new identity",
        folder=str(folder.path),
        original=twin.peer,
    )
    return [twin]


async def _look_up(network: Network, wanted: Contact, members: Sequence[Contact]) -> Contact:
    async def ask_one(member: Contact) -> None:
        nonlocal wanted
        with suppress(SwarmError):
            entries = (await ask(network, member, DHT_SERVICE, GetSwarm(), SwarmInfo)).entries
            wanted = next((entry for entry in entries if entry.peer == wanted.peer), wanted)
            nursery.cancel_scope.cancel()

    with trio.move_on_after(limits.DIAL_SECONDS):
        async with trio.open_nursery() as nursery:
            for member in members:
                nursery.start_soon(ask_one, member)
    return wanted


async def yield_to_twin(folder: StateFolder, yielded: trio.Event, task_status: trio.TaskStatus[None]) -> None:
    """Stops the peer for a twin that could not be dialled at the start, once the swarm brings it to light."""
    task_status.started()
    await yielded.wait()
    await trio.to_thread.run_sync(folder.renew_identity)
    raise SetupError(
        f"another peer runs with the identity in {folder.path}, so one state folder is a copy of the "
        "other. This one now has a new identity: start the peer again."
    )
