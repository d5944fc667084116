"""One peer's life. Its services start in the order written here, and stop in the reverse."""

import random
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.dht.actor import DhtActor
from peerd.actors.placing.claims import Claims
from peerd.actors.steward import Steward
from peerd.actors.tree import taking_requests
from peerd.actors.world import World
from peerd.daemon.admin.server import AdminServer
from peerd.daemon.admin.upkeep import Services, Upkeep
from peerd.daemon.compute import open_compute_thread
from peerd.daemon.greeting import log_serving
from peerd.daemon.joining import choose_swarm, enter_swarm, refuse_own_address
from peerd.daemon.library import Library
from peerd.daemon.listening import listening
from peerd.daemon.pairing import paired
from peerd.daemon.preparing import Loader, closing_off_loop
from peerd.daemon.remembering import keep_remembering
from peerd.daemon.settings.peer_settings import Settings, default_name, default_state_dir
from peerd.daemon.startup import Startup
from peerd.daemon.state.folder import open_state_folder
from peerd.daemon.state.returning import shed_removed_identity
from peerd.daemon.state.twins import part_from_twin, yield_to_twin
from peerd.daemon.weights.giving import Giver
from peerd.daemon.weights.taking import SwarmMembers
from peerd.engine.files.disk.freeing import trim
from peerd.engine.files.disk.tenancy import tenancy
from peerd.network.lan.neighbourhood import Neighbourhood
from peerd.network.switchboard import open_switchboard
from peerd.protocol.engine import OnProgress
from peerd.protocol.lifetime import running, ungrouped
from peerd.protocol.membership.invite import contacts_in, issue_invite
from peerd.protocol.membership.records import PATH_CHARACTERS
from peerd.protocol.model import Blocks


@dataclass(frozen=True)
class Ready:
    id: str
    invite: str
    blocks: Blocks | None
    url: str | None
    model: str  # the digest of the one that it started on


def _unusual(state_dir: Path) -> str | None:
    """The path for the peer's record, if commands must name it and a record can hold it."""
    path = str(state_dir.absolute())
    fits = len(path) <= PATH_CHARACTERS and path.isprintable()
    return path if fits and state_dir != default_state_dir() else None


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
            startup, gateway = Startup(progress), None
            if settings.http is not None:
                from peerd.daemon.gateway.app import open_gateway  # only those who use it wait for the import

                gateway = await start(open_gateway(settings, log, startup))
            if settings.pair:
                startup.begin("Waiting for a member to approve the code in this peer's terminal")
            settings = await paired(settings, folder, log)
            startup.begin("Opening the model, and looking for its swarm")
            keyring, remembered = choose_swarm(settings, folder)
            seeds = [
                *contacts_in(settings.join),
                *(remembered.contacts if remembered else ()),
                *(await part_from_twin(folder, remembered, log) if remembered else ()),
            ]
            if remembered is None:
                await shed_removed_identity(folder, keyring.key, seeds, log)
            nearby = Neighbourhood(
                lambda: keyring.key, lambda why: log.warning("cannot use the LAN", reason=why)
            )
            node = await start(listening(settings, folder.state, keyring, seeds, nearby))
            network = await start(open_switchboard(node, nearby))

            on_disk = await start(closing_off_loop())
            await trio.to_thread.run_sync(on_disk.enter_context, tenancy(settings.disk))
            members = SwarmMembers(network, seeds)
            loader = Loader(settings, startup.report, log, members)
            refuse_own_address(settings.join if remembered is None else (), node.addresses)
            swarm, checkpoint = await enter_swarm(loader, network, folder, keyring.key, remembered, seeds)
            if settings.embedding is not None:
                await loader.import_encoder()
            world = World(
                network,
                checkpoint.info,
                random.Random(),
                log,
                settings.name or default_name(),
                _unusual(folder.path),
                lambda: members.received_bytes,
            )
            dht = DhtActor(world, seeds, lambda keys: trio.to_thread.run_sync(folder.save_keys, swarm, keys))
            await start(running(dht.run))
            await start(running(dht.keys.stop_when_shut_out))
            await start(running(partial(yield_to_twin, folder, dht.yielded)))
            board = None if settings.no_lan else await start(running(partial(nearby.run, node)))
            await start(running(AdminServer(world, folder, dht.keys, upkeep, board).run))
            claims = Claims(world)
            await start(running(claims.run))

            library = Library(world, loader, claims, gateway)
            giver = Giver(network, library.checkpoints, members.activity)
            await start(running(giver.run))
            node.admit_bulk = giver.admit
            startup.begin("Loading the tokenizer")
            await library.start(checkpoint, swarm, services)
            catalogue = library.catalogue
            await claims.announce()
            await catalogue.until_open()
            if gateway is not None and settings.embedding is not None:
                encoder = await loader.encoder(settings.embedding, library.spent)
                library.spent += encoder.memory
                thread = services.enter_context(open_compute_thread())
                gateway.embed_with(settings.embedding, encoder, thread, drain)
            steward = Steward(catalogue, claims, library.keeping, returning=remembered is not None)
            startup.begin("Choosing and loading its blocks")
            await start(running(steward.run))
            startup.begin("Telling the other peers")
            await loader.off_loop(lambda _: trim())
            await start(running(partial(keep_remembering, world, library, folder, node.port, swarm)))
            sessions = await start(taking_requests(world, catalogue, library.unused_gpus))
            await catalogue.until_known()
            upkeep.serving = Services(claims, steward, sessions, library)
            if gateway is not None:
                await start(gateway.serving(world, catalogue, drain))
                upkeep.finish_http = gateway.finish

            blocks = steward.keeper.blocks if steward.keeper else None
            invite = issue_invite(keyring.key, world.contact, catalogue.live)
            log_serving(world, catalogue, blocks)
            if invite.is_loopback and all(a.is_loopback for seed in seeds for a in seed.addresses):
                log.info(f"only this machine can join; to let others, add `--listen 0.0.0.0:{node.port}`")
            url = gateway.url if gateway else None
            ready(Ready(node.peer, invite.encode(), blocks, url, world.model.manifest.digest))
            try:
                await trio.sleep_forever()
            finally:
                log.info("stopping")
