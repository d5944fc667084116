"""How fast news travels, what it costs, and what a swarm makes of real networks and bad records."""

import pytest
import trio
from msgspec.structs import replace

from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import Address
from peerd.protocol.membership.records import Claim, Intent, Rumour
from peerd.protocol.membership.signing import sign_record
from peerd.protocol.model import Blocks
from peerd.protocol.wire.links import Mailbox, ask
from peerd.protocol.wire.messages import DHT_SERVICE, Hello, News, Swap, View, Watch, Welcome
from tests.simulation.crowd import OFFER, disagreements, enlist, gather, load_of, measure
from tests.simulation.swarm import open_swarm, simulated
from tests.simulation.virtual_time import run_seeded


def watch(member):
    mailbox = Mailbox()
    member.world.link_to_dht(mailbox).send(Watch())
    return mailbox


async def records_shown(mailbox, member):
    """What each waiting view said of `member`: None where it was absent."""
    views = [(await mailbox.receive())[1] for _ in range(len(mailbox))]
    assert all(isinstance(view, View) for view in views)
    return [next((record for record in view.live if record.peer == member.name), None) for view in views]


def test_a_swarm_under_churn_converges_and_its_size_adds_little_traffic():
    small, large = (measure(peers, events=4, seconds=2) for peers in (8, 24))
    assert small.disagreements == large.disagreements == 0
    assert large.bytes_per_second <= 2 * small.bytes_per_second


@simulated
async def test_a_change_of_span_or_claim_reaches_every_watcher_within_a_second(swarm):
    mover, *others = await gather(swarm, 7)
    mailboxes = [watch(member) for member in others]
    load, intent = load_of(Blocks(1, 2), draining=True), Intent(OFFER, Claim(Blocks(0, 6)))
    mover.span_link.send(load)
    mover.intent_link.send(intent)
    await trio.sleep(1)
    for mailbox in mailboxes:
        record = (await records_shown(mailbox, mover))[-1]
        assert (record.spans, record.intent) == ((load,), intent)


@simulated
async def test_progress_is_told_at_most_once_a_second_and_figures_now_and_then(swarm):
    loader, other = await gather(swarm, 2)
    mailbox = watch(other)
    for done in range(1, 51):
        loader.intent_link.send(Intent(OFFER, Claim(Blocks(0, 6), "reading", done, 50)))
        await trio.sleep(0.1)
    await trio.sleep(1.5)
    told = {r.intent.claim.done for r in await records_shown(mailbox, loader) if r.intent.claim}
    assert 50 in told and len(told) <= 6
    loader.span_link.send(load_of(loader.blocks, legs=3))
    await trio.sleep(5)
    assert (await records_shown(mailbox, loader))[-1].spans[0].legs == 3


@simulated
async def test_of_two_peers_that_claim_at_once_each_sees_the_other_after_announcing(swarm):
    first, second = (await gather(swarm, 6))[-2:]

    async def claim(member, other):
        member.intent_link.send(Intent(OFFER, Claim(Blocks(0, 3))))
        await member.announce()
        assert (await member.view())[other.name].intent.claim

    async with trio.open_nursery() as nursery:
        nursery.start_soon(claim, first, second)
        nursery.start_soon(claim, second, first)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@simulated
async def test_dead_peers_leave_every_view_within_ten_seconds_even_if_one_was_the_first(swarm, fault):
    members = await gather(swarm, 7)
    for member in members[:2]:
        getattr(member, fault)()
    await trio.sleep(10)
    assert await disagreements(swarm) == []
    await enlist(swarm, members[-1]).start()
    assert await disagreements(swarm) == []


@pytest.mark.parametrize("one_way", [False, True])
@simulated
async def test_a_peer_that_one_cannot_reach_never_leaves_the_views_of_the_others(swarm, one_way):
    first, second, *others = await gather(swarm, 6)
    mailboxes = [watch(member) for member in others]
    swarm.internet.partition(first.name, second.name, one_way=one_way)
    await second.announce()
    await trio.sleep(15)
    assert first.name not in await second.view()
    for mailbox, member in zip(mailboxes, [first, second] * 2, strict=True):
        assert all(await records_shown(mailbox, member))


@simulated
async def test_the_halves_of_a_partition_go_on_alone_and_join_when_it_heals(swarm):
    members = await gather(swarm, 6)
    for near in members[:3]:
        for far in members[3:]:
            swarm.internet.partition(near.name, far.name)
    await trio.sleep(15)
    assert (await members[0].view()).keys() == {member.name for member in members[:3]}
    swarm.internet.heal()
    await trio.sleep(15)
    assert await disagreements(swarm) == []


def test_a_laptop_that_slept_until_it_was_forgotten_is_back_within_seconds():
    async def main():
        async with open_swarm(patience=4 * limits.FORGET_SECONDS) as swarm:
            await sleep_and_wake(swarm)

    run_seeded(0, main)


async def sleep_and_wake(swarm):
    laptop, desktop = await gather(swarm, 2)
    laptop.freeze()
    await trio.sleep(10)
    assert list(await desktop.view()) == [desktop.name]
    desktop.freeze()  # only to spare the simulation its hours
    await trio.sleep(3 * limits.FORGET_SECONDS)
    desktop.thaw()
    await trio.sleep(20)
    assert (await (await swarm.add_client(desktop)).status()).gone == []
    laptop.thaw()
    await trio.sleep(8)
    assert await disagreements(swarm) == []


@simulated
async def test_a_peer_whose_address_changes_is_found_at_the_new_one(swarm):
    members = await gather(swarm, 6)
    members[0].transport.move(Address("elsewhere", 2))
    await trio.sleep(10)
    assert await disagreements(swarm) == []


@simulated
async def test_a_whole_swarm_restarts_in_any_order(swarm):
    members = await gather(swarm, 5)
    for member in members:
        member.seeds = [other.world.contact for other in swarm.random.sample(members, 4)]
        member.kill()
    for member in swarm.random.sample(members, len(members)):
        await member.start()
    await trio.sleep(8)
    assert await disagreements(swarm) == []


@simulated
async def test_round_trips_leave_out_the_dial_and_list_the_next_leg_first(swarm):
    delays = {"peer0": 0.001, "peer1": 0.002, "peer2": 0.02, "peer3": 0.01, "peer4": 0.005}
    swarm.internet.delays |= delays
    peers = await swarm.add_peers((0, 3), None, (3, 6), (0, 2), (0, 1))
    await trio.sleep(8)
    [record] = [record for record in peers[1].sessions.entry.live if record.peer == "peer0"]
    assert list(record.round_trips) == ["peer2", "peer4", "peer3", "peer1"]
    assert record.round_trips == pytest.approx({p: 2 * (0.001 + delays[p]) for p in record.round_trips})


@pytest.mark.parametrize("filtered", [{"peer1"}, {"peer1", "peer2"}])
@simulated
async def test_peers_that_cannot_be_dialled_find_out_and_still_serve(swarm, filtered):
    swarm.internet.filtered = filtered
    await swarm.add_peers((0, 2), (2, 4), (4, 6))
    await trio.sleep(12)
    entry = await swarm.add_peer(None)
    await trio.sleep(1)
    assert {record.peer for record in entry.sessions.entry.live if not record.inbound} == filtered
    client = await swarm.add_client(entry)
    await client.generate([2, 3], max_new_tokens=5).assert_reference()
    asked = trio.current_time()
    assert len((await client.status()).peers) == 4
    assert trio.current_time() - asked < 0.1


@simulated
async def test_a_filtered_peer_returns_to_the_only_reachable_one_when_that_restarts(swarm):
    swarm.internet.filtered = {"peer1"}
    entry, _ = await swarm.add_peers((0, 3), (3, 6))
    await trio.sleep(10)
    entry.kill()
    await trio.sleep(70)
    await entry.start()
    await trio.sleep(4)
    await (await swarm.add_client(entry)).generate([2, 3], max_new_tokens=5).assert_reference()


@simulated
async def test_a_filtered_first_peer_finds_those_whom_it_knows(swarm):
    swarm.internet.filtered = {"peer0"}
    first, second = await swarm.add_peers((0, 3), (3, 6))
    assert len(second.sessions.entry.live) == 1
    first.kill()
    await first.start()
    await trio.sleep(10)
    assert {r.peer: r.inbound for r in second.sessions.entry.live} == {"peer0": False, "peer1": True}


@simulated
async def test_bad_records_are_ignored_and_logged_a_few_times(swarm):
    target, victim, sender = await gather(swarm, 3)
    old = (await target.view())[victim.name]
    victim.blocks = Blocks(0, 1)
    victim.span_link.send(load_of(victim.blocks, draining=True))
    await trio.sleep(40)
    newer, sign = replace(old, sequence=2**40), victim.network.sign
    bad = {
        "not signed": sign_record(newer, sender.network.sign),
        "newer record": sign_record(old, sign),
        "limit": sign_record(replace(newer, model="x" * limits.RECORD_BYTES), sign),
        "0:99": sign_record(replace(newer, intent=Intent(claim=Claim(Blocks(0, 99)))), sign),
    }
    rumours = [Rumour(signed) for signed in bad.values()] * 50
    await ask(sender.network, target.world.contact, DHT_SERVICE, Swap(rumours, {}), News)
    with pytest.raises(InvalidRequest, match="as its own"):
        await ask(
            sender.network, target.world.contact, DHT_SERVICE, Hello(sign_record(newer, sign), []), Welcome
        )
    assert await disagreements(swarm) == []
    reasons = [fields["reason"] for *_, fields in swarm.observer.find("record ignored")]
    assert all(part in reason for part, reason in zip([*bad, "as its own"], reasons, strict=True))
