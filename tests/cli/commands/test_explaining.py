import json
import signal

import pytest
from msgspec.structs import replace

from bench.swarm import local_swarm
from peerd.protocol.membership.invite import parse_invite
from tests.models import save_tiny_llama
from tests.product.harness import launch_rigged, rig, started, swarmctl, wait_held


@pytest.fixture(scope="module")
def half_spared(tiny_model):
    with local_swarm(tiny_model) as swarm:
        swarm.start("0:3", "3:6", "3:6", options=("--threads", "1", "--max-length", "12"))
        yield swarm


def doctor(*arguments):
    result = swarmctl("doctor", "--json", *arguments)
    return result.returncode, {each["check"]: each for each in json.loads(result.stdout)["findings"]}


def test_a_wrong_key_is_its_holders_fault_and_only_a_warning_in_the_swarm(half_spared, tiny_model):
    code, found = doctor("--join", replace(parse_invite(half_spared.invite), key=bytes(32)).encode())
    assert (code, found["wrong_key"]["level"]) == (1, "fault")
    first = half_spared.peers[0]
    code, found = doctor(tiny_model, "--state-dir", first.state_dir)
    assert (code, found["single_loss"]["peers"]) == (0, [first.id])
    assert "127.0.0.1" in found["refused"]["message"] and "unreachable" not in found


def test_doctor_names_the_file_in_which_another_model_differs(half_spared, tmp_path):
    result = swarmctl("doctor", save_tiny_llama(tmp_path, seed=1), "--join", half_spared.invite)
    assert result.returncode == 1 and "They differ in model.safetensors" in result.stdout


def test_doctor_without_a_peer_says_how_to_get_one():
    code, found = doctor()
    assert code == 1 and "`peerd --pair`" in found["local_peer"]["fix"]


def test_drill_cuts_every_leg_and_falls_short_where_there_is_no_spare(half_spared):
    result = swarmctl("drill", "--json", "--join", half_spared.invite)
    alone, spared = json.loads(result.stdout)["legs"]
    assert result.returncode == 1 and "--blocks 0:3" in alone["shortfall"] and spared["shortfall"] is None
    assert {spared["peer"], *spared["taken_over_by"]} == {peer.id for peer in half_spared.peers[1:]}
    assert all(leg["matched"] and leg["match_owed"] and leg["pause_seconds"] > 0 for leg in (alone, spared))


def test_doctor_and_watch_follow_a_peer_that_dies_and_loads_again(tiny_model):
    with local_swarm(tiny_model) as swarm:
        peer = launch_rigged(swarm, "0:6").wait_ready()
        with started("swarmctl", "status", "--watch", "--json", "--join", peer.invite) as watcher:
            reports = map(json.loads, watcher.stdout)
            assert next(reports)["single_losses"] == [peer.id]
            peer.kill()
            assert any(report.get("code") == "unreachable" for report in reports)
            code, found = doctor("--join", peer.invite)
            assert code == 1 and "nothing listens" in found["unreachable"]["message"]
            assert "firewall" not in found["unreachable"]["fix"]

            port = parse_invite(peer.invite).contact.addresses[0].port
            peer.command[peer.command.index("--listen") + 1] = f"127.0.0.1:{port}"
            rig(peer, hold=0)
            peer.launch()
            wait_held(peer)
            code, found = doctor("--state-dir", peer.state_dir)
            assert code == 1 and "0:6" in found["loading"]["message"] and "missing_blocks" not in found
            rig(peer, hold=None)
            assert any(report.get("ready") for report in reports)
            watcher.send_signal(signal.SIGINT)
            assert (watcher.communicate()[1], watcher.returncode) == ("", 130)
