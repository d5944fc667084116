"""A new key reaches the members and nobody else, through partitions and restarts, and stops no stream."""

import pytest
import trio

from peerd.client.dialogue import Dialogue
from peerd.protocol import limits, version
from peerd.protocol.errors import Internal, InvalidRequest, SetupError, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.keys import OUTDATED, REMOVED, Keys
from peerd.protocol.wire.links import ask
from peerd.protocol.wire.messages import DHT_SERVICE, KEYS_SERVICE, GetSwarm, ShareKeys, SwarmInfo
from tests.simulation.crowd import enlist, gather
from tests.simulation.fake_network import KEY
from tests.simulation.swarm import simulated


def keys_of(machine):
    return machine.network.keyring.keys


def remove(remover, victim):
    return remover.dht.keys.remove(victim.name, {})


async def assert_united(members, *, without):
    [key] = {keys_of(member).key for member in members}
    for member in members:
        assert member.stored.key == key
        assert set(await member.view()) == {each.name for each in members}
        assert not any(peer in member.dht._members.directory for peer in keys_of(member).removed)
    for outsider in without:
        assert key not in keys_of(outsider).known


async def assert_stops(member, message):
    with trio.fail_after(limits.KEY_SECONDS), pytest.raises(SetupError, match=message):
        await member.dht.keys.stop_when_shut_out(trio.TASK_STATUS_IGNORED)


async def assert_refused(outsider, members, reason):
    for member in members:
        for question in (
            (DHT_SERVICE, GetSwarm(), SwarmInfo),
            (KEYS_SERVICE, ShareKeys(Keys(KEY).history), ShareKeys),
        ):
            with pytest.raises(Unreachable) as refusal:
                await ask(outsider.network, member.world.contact, *question)
            assert refusal.value.message == reason


@simulated
async def test_the_key_reaches_all_even_behind_nat_but_no_identity_of_the_removed(swarm):
    *members, victim = await gather(swarm, 8)
    hidden = [enlist(swarm, members[0]) for _ in range(2)]
    swarm.internet.filtered |= {member.name for member in hidden}
    for member in hidden:
        await member.start()
    await trio.sleep(20)
    swarm.observer.events.clear()
    with trio.fail_after(1):
        removal = await remove(hidden[0], victim)
    assert (len(removal.informed), removal.awaited, removal.away) == (9, {}, {})
    await assert_stops(victim, "was removed.*swarmctl invite")
    disguised = await enlist(swarm, members[0]).start()
    await assert_stops(disguised, "changed its key")
    await assert_refused(victim, members, REMOVED)
    await assert_refused(disguised, members, OUTDATED)
    await assert_united(members + hidden, without=[victim, disguised])
    assert not [event for event in swarm.observer.find("peer lost") if victim.name != event[1]]
    victim.freeze()
    await trio.sleep(limits.KEY_SECONDS)
    assert not [pipe for pipe in swarm.internet.pipes if pipe.remote == victim.name]


@simulated
async def test_members_cut_off_or_killed_meanwhile_catch_up_and_one_that_was_away_is_told(swarm):
    remover, other, cut_off, killed, away, lost = await gather(swarm, 6)
    away.kill()
    lost.kill()
    await trio.sleep(10)
    killed.kill()
    for member in (remover, other):
        swarm.internet.partition(member.name, cut_off.name)
    removal = await remove(remover, lost)
    assert (set(removal.awaited), set(removal.away)) == ({cut_off.name, killed.name}, {away.name})
    other.kill()
    for member in (other, killed):
        await member.start()
    swarm.internet.heal()
    await away.start()
    await assert_stops(away, "while this one was away.*--join")
    await trio.sleep(40)
    members = [remover, other, cut_off, killed]
    await assert_united(members, without=[away, lost])

    away.kill()
    away.stored = Keys(keys_of(remover).key)  # a new invite
    await away.start()
    await trio.sleep(2)
    await assert_united([*members, away], without=[lost])
    assert KEY in away.stored.known


@simulated
async def test_a_remover_that_dies_before_telling_anyone_spreads_the_key_when_it_is_back(swarm):
    remover, *others, victim = await gather(swarm, 4)
    for member in (*others, victim):
        swarm.internet.partition(member.name, remover.name)
    await remove(remover, victim)
    remover.kill()
    swarm.internet.heal()
    assert {keys_of(member).key for member in others} == {KEY}
    remover.seeds = [others[0].world.contact]
    await remover.start()
    await trio.sleep(5)
    await assert_united([remover, *others], without=[victim])


@pytest.mark.parametrize("partitioned", [False, True])
@simulated
async def test_two_removals_at_once_converge_on_a_key_that_both_victims_together_lack(swarm, partitioned):
    peers = await gather(swarm, 8)
    left, right = peers[:4], peers[4:]
    for one in left if partitioned else ():
        for other in right:
            swarm.internet.partition(one.name, other.name)
    victims = [right.pop(), left.pop()]  # each is on the side that does not remove it
    async with trio.open_nursery() as nursery:
        nursery.start_soon(remove, left[0], victims[0])
        nursery.start_soon(remove, right[0], victims[1])
    await trio.sleep(20)
    for member in left + right if partitioned else ():  # so that no old connection is left to carry the news
        swarm.internet.reset(member.name, left[0].name)
    swarm.internet.heal()
    await trio.sleep(60)
    await assert_united(left + right, without=victims)
    pooled = keys_of(victims[0]).merged(keys_of(victims[1]).history)
    assert keys_of(left[0]).key not in pooled.known
    for victim in victims:
        await assert_stops(victim, "was removed")


@simulated
async def test_a_lone_peer_that_changed_the_key_stops_nobody_else(swarm):
    *members, loner, absent = await gather(swarm, 4)
    absent.kill()
    for member in members:
        swarm.internet.partition(member.name, loner.name)
    await trio.sleep(20)
    await remove(loner, absent)
    swarm.internet.heal()
    await trio.sleep(60)
    assert [event for event in swarm.observer.events if event[2].startswith("some peers say")]
    assert not any(member.dht.keys._is_out.is_set() for member in members)


@simulated
async def test_a_removal_that_is_refused_changes_nothing(swarm, monkeypatch):
    remover, victim, older = await gather(swarm, 3)
    with monkeypatch.context() as patch:
        patch.setattr(version, "WIRE", 1)
        older.dht._members.tell_own()
    await trio.sleep(0.2)
    with pytest.raises(InvalidRequest, match=f"{older.name[-6:]} cannot take a new key"):
        await remove(remover, victim)
    with pytest.raises(InvalidRequest, match="cannot remove itself"):
        await remove(remover, remover)

    async def full_disk(keys):
        raise SetupError("no space")

    remover.dht.keys._store = full_disk
    with pytest.raises(Internal, match="nothing was changed: no space"):
        await remove(remover, older)
    assert keys_of(remover).key == KEY
    assert list((await remove(victim, older)).awaited) == [remover.name]
    assert keys_of(remover).key == KEY and len(swarm.observer.find("cannot take the swarm's new key")) == 1
    remover.dht.keys._store = remover.store
    await trio.sleep(1)
    await assert_united([remover, victim], without=[older])


@simulated
async def test_streams_end_unchanged_and_their_client_starts_nothing_new(swarm):
    entry, *_ = await swarm.add_peers(None, (0, 3), (3, 6), (3, 6), seconds=0.01)
    client = await swarm.add_client(entry)
    request = client.generate([2, 3], max_new_tokens=200)
    kept = client.generate(
        [4], max_new_tokens=100, fields={"max_length": 200}, dialogue=Dialogue(client.entries)
    )
    await request.until(tokens=5)
    victim = swarm.holder(request, 4)
    await remove(entry, victim)
    await request.until(tokens=10)
    refused = await client.generate([5], max_new_tokens=1).end()
    assert (refused.code, refused.ending.message) == ("unreachable", OUTDATED)
    with pytest.raises(Unreachable, match="no longer work"):
        await ask(client.network, Contact(entry.name), DHT_SERVICE, GetSwarm(), SwarmInfo)
    assert request.ending is None
    await request.assert_reference()
    assert ((await kept.end()).code, kept.ids) == ("done", kept.expected()[0])
    assert swarm.holder(request, 4) is not victim and request.longest_pause < 1
    await swarm.assert_clean(after=1)
    again = await client.generate([6], max_new_tokens=1, dialogue=kept.dialogue).end()
    assert again.ending.message == OUTDATED

    async def new_key():
        return keys_of(entry).key

    client.entries.new_key = new_key
    await client.generate([5], max_new_tokens=3).assert_reference()
