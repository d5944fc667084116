import trio

from peerd.client.visit import visit_swarm
from peerd.protocol import limits
from peerd.protocol.doctor.diagnosis import diagnose
from peerd.protocol.doctor.findings import Machine, Observations
from peerd.protocol.membership.contact import Contact
from tests.simulation.fake_model import BLOCKS
from tests.simulation.swarm import simulated

WHOLE = (0, BLOCKS)


async def doctor(swarm, client):
    visit = await visit_swarm(client.network, [Contact(swarm.peers[0].name)])
    findings = diagnose(Observations(Machine(1, 1, 0, None), visit, invited=True))
    return visit, [(finding.level, finding.check, *finding.peers) for finding in findings]


@simulated
async def test_every_peer_of_a_large_swarm_dials_a_few_and_nothing_is_left(swarm):
    peers = await swarm.add_peers(*[WHOLE] * 11)
    visit, findings = await doctor(swarm, await swarm.add_client())
    dialled = [len(visit.examination.reports[peer.name].dials) for peer in peers]
    assert dialled == [limits.EXAMINED_NEIGHBOURS] * 11
    assert [finding for finding in findings if finding[0] != "note"] == []
    await swarm.assert_clean()


@simulated
async def test_two_peers_that_cannot_reach_each_other_are_named(swarm):
    _, second, third = await swarm.add_peers(WHOLE, WHOLE, WHOLE)
    swarm.internet.partition(second.name, third.name)
    _, findings = await doctor(swarm, await swarm.add_client())
    assert findings[:2] == [("fault", "unreachable", second.name), ("fault", "unreachable", third.name)]


@simulated
async def test_a_peer_that_only_the_entry_cannot_reach_is_not_called_dead(swarm):
    entry, _, far = await swarm.add_peers(WHOLE, WHOLE, WHOLE)
    swarm.internet.partition(entry.name, far.name)
    _, findings = await doctor(swarm, await swarm.add_client())
    assert findings[0] == ("fault", "unreachable", far.name)


@simulated
async def test_a_frozen_spare_is_a_warning_that_comes_in_bounded_time(swarm):
    *_, sleeper = await swarm.add_peers(WHOLE, WHOLE, WHOLE)
    client = await swarm.add_client()
    sleeper.freeze()
    with trio.fail_after(4 * limits.EXAMINATION_SECONDS):
        _, findings = await doctor(swarm, client)
    assert findings[0] == ("warning", "silent", sleeper.name)
