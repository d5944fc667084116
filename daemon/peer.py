"""One peer's life. Its services start in the order written here, and stop in the reverse."""

import random
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.dht.actor import DhtActor
from peerd.actors.placing.claims import Claims
from peerd.actors.placing.keeper import Keeper
from peerd.actors.session.draft import Draft
from peerd.actors.session.entry import EntrySettings
from peerd.actors.tree import taking_requests
from peerd.actors.world import World
from peerd.daemon.admin.server import AdminServer
from peerd.daemon.admin.upkeep import Serving, Upkeep
from peerd.daemon.compute import new_compilers, open_compute_thread
from peerd.daemon.host import open_host
from peerd.daemon.listening import listening
from peerd.daemon.preparing import Loader, closing_off_loop
from peerd.daemon.settings.peer_settings import Settings, default_state_dir
from peerd.daemon.state.folder import Membership, StateFolder, open_state_folder
from peerd.daemon.state.twins import part_from_twin, yield_to_twin
from peerd.engine.chat.model_text import load_text
from peerd.engine.files.checkpoint import Checkpoint
from peerd.network.switchboard import open_switchboard
from peerd.protocol import limits
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import OtherModel, SetupError, SwarmError
from peerd.protocol.lifetime import running, ungrouped
from peerd.protocol.membership.contact import Address
from peerd.protocol.membership.invite import Invite, explain_unreachable
from peerd.protocol.model import Blocks, Manifest
from peerd.protocol.weight_formats import WEIGHT_FORMATS
from peerd.protocol.wire.links import Mailbox, Network, ask
from peerd.protocol.wire.messages import DHT_SERVICE, GetSwarm, SwarmInfo, View, Watch

_REMEMBERED_CONTACTS = 32


@dataclass(frozen=True)
class Ready:
    id: str
    invite: str
    blocks: Blocks | None
    url: str | None = None


async def serve_peer(
    settings: Settings,
    progress: OnProgress,
    log: FilteringBoundLogger,
    ready: Callable[[Ready], None],
    drain: trio.Event,
    stopping: Callable[[], None] = lambda: None,
) -> None:
    """Runs until it is cancelled, has drained after `drain` was set, or is stopped through its socket.

    The last two call `stopping` first. It then returns only once its engines' calls have.
    """

    def stop() -> None:
        stopping()
        lifetime.cancel()

    with ungrouped(), trio.CancelScope() as lifetime:
        async with AsyncExitStack() as services:
            start = services.enter_async_context
            upkeep = await start(running(Upkeep(log, drain, stop).run))
            folder = services.enter_context(open_state_folder(settings.state_dir or default_state_dir()))
            gateway = None
            if settings.http is not None:
                from peerd.daemon.gateway.app import open_gateway  # only those who use it wait for the import

                gateway = await start(open_gateway(settings, log))
            key, remembered = _choose_swarm(settings, folder)
            seeds = [
                *(invite.contact for invite in settings.join),
                *(remembered.contacts if remembered else ()),
                *(await part_from_twin(folder, remembered, log) if remembered else ()),
            ]
            node = await start(listening(settings, folder.state, key, seeds))
            network = await start(open_switchboard(node))

            loader = Loader(settings, progress, log)
            _refuse_own_address(settings.join if remembered is None else (), node.addresses)
            checkpoint = await _open_swarms_model(loader, network, folder, remembered)
            if settings.embedding is not None:
                await loader.import_encoder()
            swarm = remembered or Membership(key, checkpoint.info.manifest, tuple(seeds))
            world = World(network, checkpoint.info, random.Random(), log)
            dht = DhtActor(world, seeds)
            await start(running(dht.run))
            await start(running(partial(yield_to_twin, folder, dht.yielded)))
            await start(running(AdminServer(world, folder.path, key, upkeep).run))
            claims = Claims(world)
            await start(running(claims.run))

            swarm = msgspec.structs.replace(swarm, quantization=await _quantization(settings, claims, swarm))
            entry, spent = await _load_entry(loader, checkpoint, services)
            if gateway is not None:
                entry = replace(entry, report=gateway.metrics.report)
                if settings.embedding is not None:
                    encoder = await loader.encoder(settings.embedding, spent)
                    spent += encoder.memory
                    thread = services.enter_context(open_compute_thread())
                    gateway.embed_with(settings.embedding, encoder, thread, drain)
            keeper, unused_gpus = None, []
            if settings.blocks is not None:
                host = await start(open_host(world, loader, checkpoint, swarm.quantization, spent))
                keeper, unused_gpus = Keeper(world, claims, host, host.blocks), host.unused_gpus
                await start(running(keeper.run))
            await _save(world, folder, node.port, swarm)
            await start(running(partial(_remember_contacts, world, folder, node.port, swarm)))
            upkeep.serving = Serving(claims, keeper, await start(taking_requests(world, entry, unused_gpus)))
            if gateway is not None:
                await start(gateway.serving(world, drain, lambda: claims.live, entry.text, entry.max_length))
                upkeep.finish_http = gateway.finish

            blocks, invite = keeper.blocks if keeper else None, Invite(key, world.contact)
            log.info("serving", peer=node.peer, blocks=str(blocks or "none"), address=str(node.addresses[0]))
            if invite.is_loopback and all(a.is_loopback for seed in seeds for a in seed.addresses):
                log.info(f"only this machine can join; to let others, add `--listen 0.0.0.0:{node.port}`")
            ready(Ready(node.peer, invite.encode(), blocks, gateway.url if gateway else None))
            try:
                await trio.sleep_forever()
            finally:
                log.info("stopping")


async def _quantization(settings: Settings, claims: Claims, swarm: Membership) -> str:
    """The owner's choice, else that of most other peers, else this peer's last."""
    chosen: str = settings.quantize
    if chosen == "auto":
        await claims.announce()
        usual = Counter(record.intent.quantization for record in claims.live)
        chosen = max(WEIGHT_FORMATS, key=lambda name: (usual[name], name == swarm.quantization))
    claims.state(quantization=chosen)
    return chosen


async def _load_entry(
    loader: Loader, checkpoint: Checkpoint, services: AsyncExitStack
) -> tuple[EntrySettings, int]:
    """Loads the tokenizer and the draft, and says how much memory the draft took."""
    max_length = loader.max_length(checkpoint)
    text = await loader.off_loop(lambda _: load_text(checkpoint))
    await loader.off_loop(lambda _: text.index_large_vocabulary())
    draft, spent, compilers = None, 0, new_compilers()
    if loader.settings.draft is not None:
        owner = await services.enter_async_context(closing_off_loop())
        engine, cache_bytes, spent = await loader.draft(loader.settings.draft, text, max_length, owner)
        draft = Draft(
            engine, services.enter_context(open_compute_thread()), compilers, cache_bytes=cache_bytes
        )
    # Tokenizing holds nothing, so an ending need not wait for it.
    offload = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
    large = partial(offload, limiter=trio.CapacityLimiter(limits.LARGE_PROMPTS))
    entry = EntrySettings(text, offload, max_length, draft, compilers=compilers, offload_large=large)
    return entry, spent


def _choose_swarm(settings: Settings, folder: StateFolder) -> tuple[bytes, Membership | None]:
    """The swarm's key, and what the folder remembers of that swarm."""
    remembered = None if settings.new_swarm else folder.state.swarm
    if settings.join:
        key = settings.join[0].key
        return key, remembered if remembered and remembered.key == key else None
    return remembered.key if remembered else secrets.token_bytes(32), remembered


def _refuse_own_address(invites: Sequence[Invite], own: Sequence[Address]) -> None:
    """A loopback invite from another machine often names the very port that this peer has just taken."""
    if invites and all(set(invite.contact.addresses) <= set(own) for invite in invites):
        raise SetupError(explain_unreachable(invites[0], f"nothing listens at {own[0]}"))


async def _open_swarms_model(
    loader: Loader, network: Network, folder: StateFolder, remembered: Membership | None
) -> Checkpoint:
    """A returning peer needs nobody to answer, so that a whole swarm can restart in any order."""
    if remembered is None:
        return await loader.checkpoint(await _ask_manifest(network, loader.settings.join))
    try:
        return await loader.checkpoint(remembered.manifest)
    except OtherModel as error:
        raise SetupError(
            f"{error} The state folder {folder.path} remembers that swarm; to start another, add --new-swarm "
            "or give another --state-dir."
        ) from None


async def _ask_manifest(network: Network, invites: Sequence[Invite]) -> Manifest | None:
    failures = []
    for invite in invites:
        try:
            return (await ask(network, invite.contact, DHT_SERVICE, GetSwarm(), SwarmInfo)).manifest
        except SwarmError as error:
            failures.append(explain_unreachable(invite, error.message))
    if failures:
        raise SetupError(failures[0])
    return None


async def _save(world: World, folder: StateFolder, port: int, swarm: Membership) -> None:
    """A full disk stops only a peer that would otherwise forget its swarm."""
    save = partial(folder.save, port=port, swarm=swarm, addresses=world.contact.addresses)
    try:
        await trio.to_thread.run_sync(save)
    except SetupError as error:
        if folder.state.swarm is None or folder.state.swarm.key != swarm.key:
            raise
        world.log.warning("could not save the list of peers", reason=str(error))


async def _remember_contacts(
    world: World, folder: StateFolder, port: int, swarm: Membership, task_status: trio.TaskStatus[None]
) -> None:
    """Keeps whom to dial after a restart. Peers that left stay listed until newer ones push them out."""
    mailbox = Mailbox()
    world.link_to_dht(mailbox).send(Watch())
    task_status.started()
    addresses = world.contact.addresses
    while isinstance(view := (await mailbox.receive())[1], View):
        live = {record.peer: record.contact for record in view.live if record.peer != world.contact.peer}
        contacts = [*live.values(), *(contact for contact in swarm.contacts if contact.peer not in live)]
        if (
            set(contacts[:_REMEMBERED_CONTACTS]) == set(swarm.contacts)
            and world.contact.addresses == addresses
        ):
            continue
        addresses = world.contact.addresses
        swarm = msgspec.structs.replace(swarm, contacts=tuple(contacts[:_REMEMBERED_CONTACTS]))
        await _save(world, folder, port, swarm)
