import json
import shutil
import time

import pytest

from peerd.client import connect
from peerd.daemon.state.folder import StateFolder
from peerd.network.identity import peer_id
from tests.daemon.hosts import peer_after
from tests.product.harness import GREEDY, run, status_at, token_ids, wait_until


def copy_of(peer, folder, *, without=None):
    wait_until(lambda: StateFolder(peer.state_dir).state.swarm.contacts)
    shutil.copytree(peer.state_dir, folder, ignore=shutil.ignore_patterns("admin.sock", "*.new"))
    state = json.loads((folder / "state.json").read_text())
    state.pop(without, None)
    (folder / "state.json").write_text(json.dumps(state))
    return folder


@pytest.mark.parametrize("without", [None, "addresses"], ids=["this release", "the first release"])
async def test_a_copy_of_a_running_peers_folder_joins_as_a_new_peer(tiny_model, tiny_pair, tmp_path, without):
    first, other = tiny_pair.peers
    with peer_after(
        "", tiny_model, copy_of(first, tmp_path / "copy", without=without), "--blocks=none"
    ) as copy:
        assert {peer.id for peer in status_at(other).peers} == {first.id, other.id, copy.id}
        assert copy.id not in (first.id, other.id) and "new identity" in copy.log
        assert peer_id(StateFolder(copy.state_dir).state.secret) == copy.id
        async with connect(other.invite) as client:
            assert len(await token_ids(client, "Once", max_new_tokens=2, **GREEDY)) == 2
    assert f"remote={first.id}" not in other.log


def test_a_killed_peers_folder_keeps_its_identity_when_moved(swarm, tiny_model, tmp_path):
    first, other = swarm.start("none", "none")
    moved = copy_of(first, tmp_path / "moved")
    first.kill()
    with peer_after("", tiny_model, moved, "--blocks=none") as returned:
        assert returned.id == first.id
        assert {peer.id for peer in status_at(other).peers} == {first.id, other.id}


def test_a_copy_that_cannot_dial_the_first_is_refused_once_the_swarm_has_both(swarm, tiny_model, tmp_path):
    first, other = swarm.start("0:6", "none")
    time.sleep(1)  # of two that start within a second, either may yield
    folder = copy_of(first, tmp_path / "copy")
    state = json.loads((folder / "state.json").read_text())
    state["addresses"] = state["swarm"]["contacts"][0][1]  # where the first is not
    (folder / "state.json").write_text(json.dumps(state))
    copy = run("peerd", tiny_model, "--state-dir", folder, "--listen=127.0.0.1:0", "--blocks=none")
    assert copy.returncode == 1 and str(folder) in copy.stderr.splitlines()[-1]
    assert peer_id(StateFolder(folder).state.secret) != first.id
    wait_until(lambda: status_at(other).ready)
    assert first.process.poll() is None
