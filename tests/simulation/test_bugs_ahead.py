"""One long stream that runs ahead recklessly through a kill, and proof that it would show a bug."""

import pytest

from peerd.actors.session.flights import Flights
from peerd.actors.span.leg import Leg
from tests.simulation.planting import plant
from tests.simulation.running_ahead import check_steps_were_understood, reckless_plans
from tests.simulation.storm import small_steps
from tests.simulation.swarm import open_swarm
from tests.simulation.virtual_time import run_seeded


def run_stream(seed):
    async def main():
        async with open_swarm(seed, patience=60) as swarm:
            await swarm.add_peer((0, 2), draft_errors=5)
            await swarm.add_peers((2, 4), (2, 4), seconds=0.004, snapshots=7)
            await swarm.add_peer((4, 6))
            client = await swarm.add_client()
            request = client.generate([2, 3], max_new_tokens=120, speculate=True, seed=seed)
            await request.until(tokens=60)
            swarm.holder(request, 2).kill()
            await request.assert_reference()
            check_steps_were_understood(swarm.observer)
            await swarm.assert_clean()
            return swarm.observer.find("session ended")[0][-1]

    with small_steps(), reckless_plans(seed):
        return run_seeded(seed, main)


def test_a_stream_runs_ahead_through_a_kill():
    assert run_stream(1)["steps_ahead"] > 5


BUGS = {
    "a step ahead outlives a wrong first token": (Flights.land, "== flight.length", ">= flight.length - 1"),
    "the last leg overlooks a wrong guess": (Leg.finish, " and sampled[:-1] == step.ids[1:]", ""),
    "a step ahead passes for a correction": (Leg.queue, " and not step.ahead", ""),
    "a correction leaves the dead steps waiting": (Leg.queue, "self.steps.clear()", "pass"),
    "a dead step's results pass for its correction's": (Leg.finish, "is not self.begun", "is None"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_it_catches_a_planted_bug(bug, monkeypatch):
    plant(monkeypatch, *BUGS[bug])
    with pytest.raises(AssertionError):
        for seed in range(1, 20, 2):
            run_stream(seed)
