"""Keeps in the state folder what a peer needs after a restart: whom to dial, and the swarm's models."""

from functools import partial

import msgspec
import trio

from peerd.actors.world import World
from peerd.daemon.library import Library
from peerd.daemon.state.folder import Membership, StateFolder
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address

_CONTACTS = 32


async def keep_remembering(
    world: World,
    library: Library,
    folder: StateFolder,
    port: int,
    swarm: Membership,
    task_status: trio.TaskStatus[None],
) -> None:
    """Has started once it has saved."""

    def now() -> tuple[Membership, tuple[Address, ...]]:
        return _updated(swarm, library, world), world.contact.addresses

    swarm, addresses = now()
    await _save(world, folder, port, swarm)
    task_status.started()
    while True:
        await library.catalogue.until(lambda: now() != (swarm, addresses))  # noqa: B023
        swarm, addresses = now()
        await _save(world, folder, port, swarm)


def _updated(swarm: Membership, library: Library, world: World) -> Membership:
    """Peers that left stay listed until newer ones push them out."""
    catalogue, own, removed = library.catalogue, world.contact.peer, world.network.keyring.keys.removed
    live = {record.peer: record.contact for record in catalogue.live if record.peer != own}
    contacts = [*live.values(), *(each for each in swarm.contacts if each.peer not in live)]
    contacts = [each for each in contacts if each.peer not in removed][:_CONTACTS]
    names = swarm.names | {record.peer: record.name for record in catalogue.live if record.name}
    manifest = catalogue.models[catalogue.own].world.model.manifest
    return msgspec.structs.replace(
        swarm,
        manifest=swarm.manifest if swarm.manifest.files == manifest.files else manifest,
        contacts=swarm.contacts if set(contacts) == set(swarm.contacts) else tuple(contacts),
        names={each.peer: names[each.peer] for each in contacts if each.peer in names},
        quantization=library.quantization,
        default=catalogue.newest,
        others=tuple(each for each in catalogue.manifests if each.files != manifest.files),
    )


async def _save(world: World, folder: StateFolder, port: int, swarm: Membership) -> None:
    """A full disk stops only a peer that would otherwise forget its swarm."""
    save = partial(folder.save, port=port, swarm=swarm, addresses=world.contact.addresses)
    try:
        await trio.to_thread.run_sync(save)
    except SetupError as error:
        if folder.state.swarm is None or folder.state.swarm.key != world.network.keyring.key:
            raise
        world.log.warning("could not save the list of peers", reason=str(error))
