"""What a peer logs once it serves: what it holds, and what its swarm still lacks."""

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.world import World
from peerd.protocol.doctor.diagnosis import coverage
from peerd.protocol.doctor.status import status_of
from peerd.protocol.model import Blocks


def log_serving(world: World, catalogue: Catalogue, blocks: Blocks | None) -> None:
    own, address = world.contact.peer, str(world.contact.addresses[0])
    world.log.info("serving", peer=own, name=world.name, blocks=str(blocks or "none"), address=address)
    model = catalogue.models[catalogue.own].world.model
    status = status_of(model, own, catalogue.live, [], catalogue.served).without_other_models()
    if status.missing:
        advice = " ".join(f"{each.message} {each.fix}" for each in coverage(status) if each.level == "fault")
        missing = ", ".join(map(str, status.missing))
        world.log.info("the swarm cannot answer yet", missing_blocks=missing, advice=advice)
