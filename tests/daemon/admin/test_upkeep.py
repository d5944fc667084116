"""Real peers that place themselves, drain, pause and resume."""

import json

from peerd.client import connect
from peerd.daemon.settings.peer_settings import default_name
from tests.product.harness import (
    GREEDY,
    events_of,
    launch_rigged,
    read_until,
    rig,
    run,
    start_rigged,
    started,
    status_at,
    swarmctl,
    token_ids,
    wait_held,
    wait_until,
)

HALF = ("--memory=1.02MB", "--max-length=64")  # room for three of the six blocks


async def test_peers_with_only_their_memory_cover_the_model_and_mend_a_loss(swarm):
    [entry] = swarm.start("none")
    swarm.start("auto", "auto", "auto", options=HALF)
    status = status_at(entry)
    held = [peer for peer in status.peers if peer.start is not None]
    assert status.ready and [peer.end - peer.start for peer in held] == [3, 3, 3]
    async with connect(entry.invite) as client:
        expected = await token_ids(client, "Once", max_new_tokens=8, **GREEDY)
        [alone] = [peer for peer in held if sum(other.start == peer.start for other in held) == 1]
        swarm.peer(alone.id).kill()
        assert await token_ids(client, "Once", max_new_tokens=8, **GREEDY) == expected
    assert sum("moving" in peer.log for peer in swarm.peers) == 1


async def test_restarting_every_peer_in_turn_changes_no_token(swarm):
    peers = start_rigged(swarm, "0:6", "0:6", options=("--listen", "127.0.0.1"))
    async with connect(swarm.invite) as client:
        expected = await token_ids(client, [5, 6], max_new_tokens=30, **GREEDY)
        for peer in peers:
            rig(peer, hold=10)
        async with client.generate([5, 6], max_new_tokens=30, **GREEDY) as stream:
            events = stream.events()
            first = swarm.peer((await anext(events)).legs[0].peer)
            [second] = [peer for peer in peers if peer is not first]
            rig(second, hold=20)
            for peer in (first, second):
                wait_held(peer)
                peer.process.terminate()
                wait_until(lambda peer=peer: "draining" in peer.log)
                rig(peer, hold=None)
                assert peer.process.wait(60) == 0
                peer.kill()
                peer.launch()
                peer.wait_ready()
            assert [token.id async for token in stream] == expected
    assert all("none left" in peer.log and "No other peer" not in peer.log for peer in peers)


def test_an_invite_that_has_been_used_outlives_its_issuer(swarm):
    issuer, _ = swarm.start("none", "0:6")
    request = ("generate", "Hi", "--max-new-tokens=3", "--seed=1", "--join", issuer.invite)
    before = swarmctl(*request)
    issuer.kill()
    after = swarmctl(*request)
    assert (after.returncode, after.stdout) == (0, before.stdout)


def test_an_only_holder_says_so_and_lets_its_stream_finish_before_it_stops(swarm):
    [peer] = start_rigged(swarm, "0:6")
    here = ("--state-dir", peer.state_dir, "--json")
    rig(peer, hold=8)
    with started("swarmctl", "generate", "Hi", "--max-new-tokens=20", "--ignore-eos", *here) as client:
        read_until(client, "token")
        with started("swarmctl", "drain", *here) as drain:
            assert "No other peer holds blocks 0:6" in drain.stderr.readline()
            rig(peer, hold=None)
            assert json.loads(drain.stdout.read()) == {
                "drained": peer.id,
                "name": default_name(),
                "complete": True,
            }
        assert events_of(client.stdout.read())[-1]["completion_tokens"] == 20
    assert peer.process.wait(60) == 0


def test_a_drain_ends_the_peer_although_its_engine_hangs(swarm):
    short = dict.fromkeys(["DRAIN_SECONDS", "ENDING_GRACE_SECONDS"], 0.1) | {"STOP_SECONDS": 1}
    peer = launch_rigged(swarm, "0:6", RIG_LIMITS=json.dumps(short)).wait_ready()
    here = ("--state-dir", peer.state_dir, "--json")
    rig(peer, hold=1)
    with started("swarmctl", "generate", "Hi", *here):
        wait_held(peer)
        with started("swarmctl", "drain", *here) as drain:
            assert peer.process.wait(20) == 1
            assert json.loads(drain.stdout.read()) == {
                "drained": peer.id,
                "name": default_name(),
                "complete": False,
            }
    assert "leaving without the engine" in peer.log


def test_a_joiner_takes_the_swarms_quantisation_logs_json_and_pauses(swarm):
    [entry] = swarm.start("none", options=("--quantize=int8",))
    [peer] = swarm.start("auto", options=("--log-format=json",))
    here = ("--state-dir", peer.state_dir)
    assert {each.id: each.quantization for each in status_at(entry).peers}[peer.id] == "int8"
    assert swarmctl("pause", *here).stdout == f"paused {default_name()}#{peer.id[-6:]}\n"
    assert not status_at(entry).ready
    assert swarmctl("resume", *here).stdout == "serving blocks 0:6\n"
    assert status_at(entry).ready
    wait_until(lambda: "resumed" in peer.log)
    assert {"serving", "paused", "resumed"} <= {line["event"] for line in events_of(peer.log)}
    refusal = swarmctl("pause", "--state-dir", entry.state_dir)
    assert refusal.returncode == 2 and "--blocks none" in refusal.stderr
    second = run("peerd", swarm.model, *here, "--log-format=json")
    assert second.returncode == 1 and "in use" in json.loads(second.stderr)["reason"]
