"""A peer's start, stop and return."""

import contextlib
import os
import signal
import socket
import stat

import pytest

from peerd.client import connect
from peerd.daemon.listening import DEFAULT_PORT
from peerd.daemon.state.folder import is_in_use
from peerd.protocol.membership.invite import parse_invite
from tests.models import save_tiny_llama
from tests.product.harness import (
    GREEDY,
    launch_rigged,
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


def invite_of(process):
    word, invite = process.stdout.readline().split()
    assert word == "ready"
    return invite


def test_with_no_options_a_peer_serves_everything_privately_and_keeps_its_port(tiny_model, tmp_path):
    variables = {"XDG_STATE_HOME": str(tmp_path)}
    with socket.socket() as squatter:
        squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as a peer does
        with contextlib.suppress(OSError):  # taken already, which is all that is needed
            squatter.bind(("127.0.0.1", DEFAULT_PORT))
            squatter.listen()
        with started("peerd", tiny_model, env=os.environ | variables, umask=0) as peer:
            invite = invite_of(peer)
            assert ": ready" in swarmctl("status", environment=variables).stdout
            folder = tmp_path / "peerd" / socket.gethostname().partition(".")[0]
            modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in [folder, *folder.iterdir()]}
            peer.terminate()
            more_output, log = peer.communicate()
    [address] = parse_invite(invite).contact.addresses
    assert address.is_loopback and address.port != DEFAULT_PORT
    assert f"--listen 0.0.0.0:{address.port}" in log
    assert (peer.returncode, more_output) == (0, "")
    assert modes == {folder.name: 0o700} | dict.fromkeys(
        ["state.json", "options.json", "lock", "admin.sock"], 0o600
    )
    with started("peerd", tiny_model, env=os.environ | variables) as peer:
        assert invite_of(peer) == invite


async def test_a_whole_swarm_returns_in_any_order_with_no_new_invite(swarm):
    peers = swarm.start("0:3", "3:6", options=("--listen", "127.0.0.1"))
    invite = swarm.invite
    for peer in peers:
        peer.kill()
    for peer in reversed(peers):
        peer.command = [word for word in peer.command if word not in ("--join", invite)]
        peer.launch()
        peer.wait_ready()
    async with connect(invite) as client:
        assert len(await token_ids(client, "Once", max_new_tokens=2, **GREEDY)) == 2


def test_a_folder_that_remembers_another_model_says_how_to_start_afresh(swarm, tmp_path):
    [peer] = swarm.start("none")
    peer.kill()
    arguments = [save_tiny_llama(tmp_path, seed=1), "--state-dir", peer.state_dir, "--listen=127.0.0.1:0"]
    assert "--new-swarm" in run("peerd", *arguments).stderr
    with started("peerd", *arguments, "--new-swarm") as fresh:
        assert parse_invite(invite_of(fresh)).key != parse_invite(peer.invite).key
    assert (peer.state_dir / "state.previous.json").exists()


def test_auto_takes_the_missing_blocks_that_fit_and_all_if_it_can(swarm):
    [first] = swarm.start("0:2")
    small = swarm.launch("auto", "--memory=840kB", "--attn-cache-size=300kB").wait_ready()
    rest = swarm.launch("auto").wait_ready()
    spans = {peer.id: (peer.start, peer.end) for peer in status_at(first).peers}
    assert spans == {first.id: (0, 2), small.id: (2, 4), rest.id: (0, 6)}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("moment", ["starting", "loading"])
def test_a_signal_before_ready_stops_the_peer_with_status_0(swarm, moment, number):
    peer = launch_rigged(swarm, "auto")
    rig(peer, hold=0)
    wait_held(peer) if moment == "loading" else wait_until(peer.state_dir.exists)
    peer.process.send_signal(number)
    assert (peer.process.wait(60), peer.process.stdout.read()) == (0, b"")
    assert "Traceback" not in peer.log
    assert not is_in_use(peer.state_dir) and not (peer.state_dir / "admin.sock").exists()


async def test_a_stream_goes_on_when_its_entry_and_holder_is_stopped_in_order(swarm):
    leaver, _ = start_rigged(swarm, "0:6", "none")
    async with connect(leaver.invite) as client:
        expected = await token_ids(client, [5, 6], max_new_tokens=30, **GREEDY)
        rig(leaver, hold=1)
        async with client.generate([5, 6], max_new_tokens=30, **GREEDY) as stream:
            [spare] = swarm.start("0:6")
            wait_held(leaver)
            leaver.process.send_signal(signal.SIGINT)
            wait_until(lambda: "stopping" in leaver.log)
            rig(leaver, hold=None)
            assert [token.id async for token in stream] == expected
    assert [leg.peer for leg in stream.result.closed] == [spare.id]
    assert leaver.process.wait(60) == 0
    assert "Traceback" not in leaver.log


def test_a_deep_state_folder_still_has_an_admin_socket(tiny_model, tmp_path):
    folder = tmp_path / ("deep" * 40)
    with started("peerd", tiny_model, "--state-dir", folder, "--listen=127.0.0.1:0") as peer:
        invite = invite_of(peer)
        assert swarmctl("invite", "--state-dir", folder).stdout.strip() == invite
