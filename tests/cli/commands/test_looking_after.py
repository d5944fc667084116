import pytest

from bench.swarm import local_swarm
from tests.product.harness import events_of, swarmctl


@pytest.fixture(scope="module")
def gappy(tiny_model):
    with local_swarm(tiny_model) as swarm:
        swarm.start("none", "1:4")
        yield swarm


@pytest.mark.parametrize("through", ["--join", "--state-dir"])
def test_status_gives_coverage_and_each_peer(gappy, through):
    entry, holder = gappy.peers
    target = entry.invite if through == "--join" else entry.state_dir
    [status] = events_of(swarmctl("status", "--json", through, target).stdout)
    assert (status["blocks"], status["self"], status["ready"]) == (6, entry.id, False)
    assert (status["missing"], status["gone"]) == ([[0, 1], [4, 6]], [])
    fields = ("start", "end", "legs", "cache_reserved_bytes")
    assert {peer["id"]: [peer[field] for field in fields] for peer in status["peers"]} == {
        entry.id: [None, None, 0, 0],
        holder.id: [1, 4, 0, 0],
    }


def test_status_draws_who_holds_what_and_says_what_to_add(gappy):
    drawing = swarmctl("status", environment={"PEERD_JOIN": gappy.invite}).stdout
    assert all(part in drawing for part in ("not ready", "·███··", "--blocks 0:1", "--blocks 4:6"))


def test_invite_prints_the_word_of_the_ready_line(gappy):
    assert swarmctl("invite", "--state-dir", gappy.peers[1].state_dir).stdout == gappy.peers[1].invite + "\n"


@pytest.mark.parametrize("command", [["stop"], ["cancel", "abc"], ["invite"]])
def test_an_invite_does_not_let_its_holder_look_after_a_peer(gappy, command):
    result = swarmctl(*command, "--join", gappy.invite)
    assert result.returncode == 2 and "--state-dir" in result.stderr


def test_stop_ends_the_peer_and_the_swarm_sees_it_go(gappy):
    leaver = gappy.launch("none").wait_ready()
    assert swarmctl("stop", "--state-dir", leaver.state_dir).returncode == 0
    assert not (leaver.state_dir / "admin.sock").exists()
    assert leaver.process.wait() == 0
    [status] = events_of(swarmctl("status", "--json", "--state-dir", gappy.peers[0].state_dir).stdout)
    assert leaver.id not in [peer["id"] for peer in status["peers"]]
    assert "no peer is running" in swarmctl("stop", "--state-dir", leaver.state_dir).stderr


def test_a_state_folder_with_a_mistyped_home_is_named():
    [error] = events_of(swarmctl("status", "--json", "--state-dir", "~.local/peerd").stdout)
    assert error["code"] == "unreachable" and "~.local/peerd" in error["message"]


def test_a_config_file_gives_the_folder_or_else_the_invite(gappy, tmp_path):
    entry, holder = gappy.peers[:2]
    for folder, answering in (holder.state_dir, holder), (tmp_path / "unused", entry):
        (config := tmp_path / "peerd.toml").write_text(f'state_dir = "{folder}"\njoin = "{entry.invite}"')
        [status] = events_of(swarmctl("status", "--json", environment={"PEERD_CONFIG": str(config)}).stdout)
        assert status["self"] == answering.id
