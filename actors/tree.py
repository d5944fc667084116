"""A peer's actors, started in one order and stopped in its reverse."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from peerd.actors.examiner import Examiner
from peerd.actors.session.actor import SessionActor
from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.protocol.doctor.examination import UnusedGpu
from peerd.protocol.lifetime import running
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import DHT_SERVICE, Announce, Confirmed


@asynccontextmanager
async def taking_requests(
    world: World, catalogue: Catalogue, unused_gpus: Sequence[UnusedGpu] = ()
) -> AsyncIterator[SessionActor]:
    """Starts the session actor, the last of the actors, then tells the swarm that this peer serves."""
    actor = SessionActor(world, catalogue)
    async with running(Examiner(world, catalogue, unused_gpus).run), running(actor.run):
        await ask(world.network, world.contact, DHT_SERVICE, Announce(), Confirmed)
        yield actor
