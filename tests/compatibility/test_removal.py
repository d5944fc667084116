"""A peer of the release cannot take a new key, but it can be removed, and can join with the new invite."""

import subprocess

from tests.compatibility.installations import CURRENT
from tests.product.harness import status_at, swarmctl, wait_until

OPTIONS = ("--blocks", "none", "--listen", "127.0.0.1:0")


def test_the_release_is_removed_is_told_why_and_can_use_the_new_invite(release, tiny_model, tmp_path):
    with (
        CURRENT.peer(tiny_model, tmp_path / "current", *OPTIONS) as current,
        release.peer(tiny_model, tmp_path / "old", *OPTIONS, "--join", current.wait_ready().invite) as old,
    ):
        local = ("--state-dir", current.state_dir)
        assert swarmctl("remove", old.wait_ready().id, *local).returncode == 0
        wait_until(lambda: "this peer was removed from the swarm" in old.log)
        assert [peer.id for peer in status_at(current).peers] == [current.id]
        command = [release.programs / "swarmctl", "status", "--join", current.invite]
        assert (
            "earlier invites no longer work" in subprocess.run(command, capture_output=True, text=True).stderr
        )
        assert release.status("--join", swarmctl("invite", *local).stdout.strip())["self"] == current.id
