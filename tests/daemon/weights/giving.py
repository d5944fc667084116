"""Peers that only give and take weights, on real sockets."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from peerd.daemon.weights.giving import Giver
from peerd.daemon.weights.taking import SwarmMembers
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.shared.opening import share
from peerd.network.identity import new_secret
from peerd.network.p2p import open_transport
from peerd.network.switchboard import Switchboard, open_switchboard
from peerd.protocol.lifetime import running
from peerd.protocol.membership.contact import Address, Contact

_KEY = bytes(32)


class Member(NamedTuple):
    network: Switchboard
    others: SwarmMembers


@asynccontextmanager
async def member(*offered: Checkpoint, knows: Sequence[Contact] = ()) -> AsyncIterator[Member]:
    async with (
        open_transport(new_secret(), _KEY, listen=Address("127.0.0.1", 0)) as node,
        open_switchboard(node) as network,
    ):
        others = SwarmMembers(network, knows)
        checkpoints = {each.info.manifest.digest: share(each, others) for each in offered}
        giver = Giver(network, checkpoints, others.activity)
        node.admit_bulk = giver.admit
        async with running(giver.run):
            yield Member(network, others)
