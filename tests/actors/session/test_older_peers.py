"""What the first release cannot sample or score goes to a newer last leg."""

import msgspec
import pytest

from peerd.actors.session.entry import Entry
from peerd.protocol.model import Ban, Sampling
from tests.simulation import swarm as simulation
from tests.simulation.fake_model import MODEL, FakeEngine
from tests.simulation.swarm import simulated


@pytest.fixture(autouse=True)
def first_peer_is_older(monkeypatch):
    def see(entry, live, see=Entry.see):
        see(entry, [msgspec.structs.replace(r, wire=1) if r.peer == "peer0" else r for r in live])

    monkeypatch.setattr(Entry, "see", see)


class Older(FakeEngine):
    def run(self, batch):
        for work in batch:
            self._require(work.sampling == work.sampling.for_any_wire() and not work.scored, "too new")
        return super().run(batch)


@pytest.mark.parametrize("option", [{"typical_p": 0.5}, {"prompt_logprobs": 0}], ids=str)
@simulated
async def test_a_new_option_is_refused_by_name_until_a_newer_peer_holds_the_last_block(swarm, option):
    await swarm.add_peer((0, 6), kind=Older)
    client = await swarm.add_client()
    refused = await client.generate([2, 3], max_new_tokens=4, **option).end()
    assert refused.code == "no_route"
    assert refused.ending.message.startswith(f"{next(iter(option))} needs a newer peerd")
    await swarm.add_peer((4, 6))
    await swarm.assert_clean(after=1)
    request = client.generate([2, 3], max_new_tokens=4, **option)
    await request.assert_reference()
    assert [leg.peer for leg in request.routes[0].legs] == ["peer0", "peer1"]


def test_a_new_default_of_the_checkpoint_does_not_rule_out_an_older_peer(monkeypatch):
    sampling = Sampling(bans=(Ban((5,)),))
    monkeypatch.setattr(simulation, "MODEL", msgspec.structs.replace(MODEL, sampling=sampling))

    @simulated
    async def story(swarm):
        await swarm.add_peer((0, 6), kind=Older)
        await (await swarm.add_client()).generate([2], max_new_tokens=4).assert_reference()
        assert swarm.observer.find("some of the checkpoint's sampling defaults wait for an upgrade")

    story()
