"""Each disk is a small tmpfs in a mount namespace of its own."""

import subprocess
from pathlib import Path

import pytest

from tests.daemon.hosts import peer_after, peer_command, with_own_mounts
from tests.product.harness import PATIENCE_SECONDS, status_at


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk"


def mounted(disk):
    return f"mount -t tmpfs -o size=1m tmpfs {disk}"


def filled(disk, *, but_pages=0):
    spare = f"$(({but_pages} * $(getconf PAGESIZE)))"
    return f"cat /dev/zero >{disk}/filler 2>/dev/null || truncate -s -{spare} {disk}/filler"


@pytest.mark.parametrize("free_pages", [0, 1], ids=["for the lock", "for the state"])
def test_a_first_start_with_no_room_names_the_folder_and_leaves_nothing(tiny_model, disk, free_pages):
    script = f'{mounted(disk)}; {filled(disk, but_pages=free_pages)}; "$@"; echo $?; ls -A {disk}'
    peer = peer_command(tiny_model, disk / "peerd" / "state", "--blocks=none")
    command = [*with_own_mounts(), "sh", "-c", script, "sh", *peer]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert result.stdout.split() == ["1", "filler"]
    [message] = result.stderr.splitlines()
    assert f"{disk}/peerd/state: No space left" in message


def test_a_returning_peer_serves_from_a_full_disk(swarm, tiny_model, disk):
    [before] = swarm.start("none")
    before.kill()
    script = f"{mounted(disk)}; cp {before.state_dir}/state.json {disk}; {filled(disk)}"
    with peer_after(script, tiny_model, disk, "--blocks=none", prefix=with_own_mounts()) as peer:
        assert peer.id == before.id and "No space left" in peer.log
        seen_inside = Path(f"/proc/{peer.process.pid}/root{disk}")
        assert {file.name for file in seen_inside.iterdir()} == {"filler", "state.json", "lock", "admin.sock"}


def test_a_full_cache_folder_costs_one_warning_and_keeps_no_drafts(tiny_model, disk, tmp_path):
    script = f"{mounted(disk)}; {filled(disk)}; export XDG_CACHE_HOME={disk}"
    with peer_after(
        script, tiny_model, tmp_path / "state", "--quantize=int8", prefix=with_own_mounts()
    ) as peer:
        assert status_at(peer).ready
        [warning] = [line for line in peer.log.splitlines() if "warning" in line]
        assert str(disk) in warning
        assert not Path(f"/proc/{peer.process.pid}/root{disk}/peerd/quantized").exists()
