"""Lets a peer that was removed come back, when its owner gives it a new invite."""

from collections.abc import Sequence
from contextlib import suppress

import trio
from structlog.typing import FilteringBoundLogger

from peerd.daemon.state.folder import StateFolder
from peerd.network.p2p import open_transport
from peerd.network.switchboard import open_switchboard
from peerd.protocol.errors import SwarmError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.keys import REMOVED
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetSwarm, SwarmInfo


async def shed_removed_identity(
    folder: StateFolder, key: bytes, members: Sequence[Contact], log: FilteringBoundLogger
) -> None:
    """A removed identity stays out for good. Call it before listening, for a key new to the folder."""
    if folder.state.swarm is None:
        return

    async def ask_one(member: Contact) -> None:
        with suppress(SwarmError):
            await ask(network, member, DHT_SERVICE, GetSwarm(), SwarmInfo)
            nursery.cancel_scope.cancel()
        if network.keyring.objection:
            nursery.cancel_scope.cancel()

    async with (
        open_transport(folder.state.secret, key) as node,
        open_switchboard(node) as network,
        trio.open_nursery() as nursery,
    ):
        for member in members:
            nursery.start_soon(ask_one, member)
    if network.keyring.objection == REMOVED:
        folder.renew_identity()
        log.info("this peer was removed from that swarm, so it returns with a new identity")
