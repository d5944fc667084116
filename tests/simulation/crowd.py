"""Large swarms of peers that run only their DHT actor, and the traffic that churn causes in them."""

import random
import statistics
from dataclasses import dataclass
from unittest import mock

import trio

from peerd.actors.dht import members as members_module
from peerd.actors.dht.actor import DhtActor
from peerd.actors.world import World
from peerd.protocol.lifetime import running
from peerd.protocol.membership.contact import Address
from peerd.protocol.membership.records import DeviceOffer, Intent, Offer, SpanInfo, SpanLoad
from peerd.protocol.membership.signing import check_record
from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.wire.links import Mailbox, ask
from peerd.protocol.wire.messages import DHT_SERVICE, Announce, Confirmed, View, Watch
from tests.simulation.fake_model import BLOCKS, MODEL, SHAPE
from tests.simulation.observer import RecordingLog
from tests.simulation.swarm import Machine, open_swarm
from tests.simulation.virtual_time import run_seeded

SETTLING_SECONDS = 10
OFFER = Offer((DeviceOffer(Footprint((10**9,) * BLOCKS, 10**9, 10**9, 0, SHAPE), 10**10),), None, 1000, True)


def load_of(blocks, **figures):
    return SpanLoad(SpanInfo("span", blocks, "native", "none", "fp32", True, SHAPE, 10**9, 1000), **figures)


class Member(Machine):
    """It reports a span and an offer, as the other actors of a whole peer would."""

    def __init__(self, swarm, seeds):
        number = len(swarm.peers)
        super().__init__(swarm, f"member{number}".ljust(52, "_"))  # as long as a real id
        self.address, self.seeds, self.announces = Address(f"host{number}", 1), seeds, True

    async def boot(self, services):
        swarm = self.swarm
        self.transport.addresses = (self.address,)
        log = RecordingLog(swarm.observer, self.name)
        self.world = World(self.network, MODEL, random.Random(swarm.random.random()), log)
        self.dht = DhtActor(self.world, self.seeds, self.store)
        await services.enter_async_context(running(self.dht.run))
        self.span_link, self.intent_link = (self.world.link_to_dht(Mailbox()) for _ in range(2))
        services.callback(self.span_link.close)
        start = swarm.random.randrange(BLOCKS)
        self.blocks = Blocks(start, swarm.random.randint(start + 1, BLOCKS))
        self.span_link.send(load_of(self.blocks))
        self.intent_link.send(Intent(OFFER))
        if self.announces:
            await self.announce()

    async def announce(self):
        await ask(self.network, self.world.contact, DHT_SERVICE, Announce(), Confirmed)

    async def view(self):
        view = await ask(self.network, self.world.contact, DHT_SERVICE, Watch(), View)
        return {record.peer: record for record in view.live}


def enlist(swarm, inviter=None):
    member = Member(swarm, [inviter.world.contact] if inviter else [])
    swarm.internet.delays[member.name] = swarm.random.choice([0.001, 0.005, 0.02])
    swarm.peers.append(member)
    return member


async def gather(swarm, count):
    """Through the first, and without `Announce`, which would take most of the time."""
    first = await enlist(swarm).start()
    for member in [enlist(swarm, first) for _ in range(count - 1)]:
        member.announces = False
        await member.start()
        member.announces = True
        await trio.sleep(0.05)
    await trio.sleep(1)
    return list(swarm.peers)


async def disagreements(swarm):
    """The living members whose view is not exactly the living members, with their blocks and addresses."""
    living = [member for member in swarm.peers if member.alive and not member.frozen]
    truth = {member.name: (member.world.contact, [member.blocks]) for member in living}
    wrong = []
    for member in living:
        view = await member.view()
        if {peer: (r.contact, [load.span.blocks for load in r.spans]) for peer, r in view.items()} != truth:
            wrong.append(member.name)
    return wrong


@dataclass(frozen=True)
class Traffic:
    bytes_per_second: float  # in and out, at the mean peer that the churn did not touch
    dials_per_minute: float
    disagreements: int  # `SETTLING_SECONDS` after the last event


async def churn(swarm, events, seconds):
    """Kills, joins, stops and restarts in turn. Returns the members that it touched."""
    touched, down = set(), []
    for event in range(events):
        member = swarm.random.choice([m for m in swarm.peers if m.alive and m.ready.is_set()])
        match event % 4:
            case 0:
                member.kill()
                down.append(member)
            case 1:
                member = enlist(swarm, member)
                member.launch()
            case 2:
                member.stop()
                down.append(member)
            case 3:
                member = down.pop(swarm.random.randrange(len(down)))
                member.seeds = [other.world.contact for other in swarm.peers if other.alive][:4]
                await member.stopped.wait()
                member.launch()
        touched.add(member)
        await trio.sleep(seconds / events)
    return touched


def checking_each_record_once():
    """Every member would come to the same verdict, and hold a copy of its own."""
    checked = {}

    def check(signed, models, verify):
        key = signed.payload, signed.signature
        if key not in checked:
            checked[key] = check_record(signed, models, verify)
        return checked[key]

    return mock.patch.object(members_module, "check_record", check)


def measure(peers, *, events, seconds, warm_up=0, seed=0):
    async def main():
        async with open_swarm(seed, patience=10**6) as swarm:
            members, internet = await gather(swarm, peers), swarm.internet
            await trio.sleep(warm_up)
            internet.traffic.clear()
            internet.dials.clear()
            started = trio.current_time()
            touched = await churn(swarm, events, seconds)
            await trio.sleep_until(started + seconds + SETTLING_SECONDS)
            idle = [member.name for member in members if member not in touched]
            elapsed = trio.current_time() - started
            return Traffic(
                statistics.mean(internet.traffic[name] for name in idle) / elapsed,
                statistics.mean(internet.dials[name] for name in idle) / elapsed * 60,
                len(await disagreements(swarm)),
            )

    with checking_each_record_once():
        return run_seeded(seed, main)
