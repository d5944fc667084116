"""Joining with the invite alone, and coming back with nothing at all."""

import json
from contextlib import ExitStack

from bench.swarm import PeerProcess, clean_environment, program
from peerd.daemon import run_peer
from peerd.protocol.model import Blocks
from tests.product.harness import run, status_at, swarmctl


def test_a_follower_joins_past_a_dead_issuer_and_comes_back_as_it_ran(swarm, tmp_path):
    member = swarm.launch("0:3", "--name", "den").wait_ready()
    assert "missing_blocks=3:6" in member.log and "`peerd --blocks 3:6 --join`" in member.log
    issuer = swarm.launch("none").wait_ready()
    issuer.kill()
    folder, config = tmp_path / "state", tmp_path / "peerd.toml"
    config.write_text('state_dir = "state"\nname = "attic"')

    with ExitStack() as running:

        def start(*options):
            command = [program("peerd"), "--stop-with-stdin", *map(str, options)]
            peer = PeerProcess(command, folder, clean_environment())
            running.callback(peer.kill)
            return peer.wait_ready()

        options = ["--config", config, "--listen=127.0.0.1:0", "--blocks=3:6", "--max-length=99"]
        first = start("--join", issuer.invite, *options)
        answer = swarmctl("generate", "Hi", "--max-new-tokens=1", "--json", "--join", issuer.invite)
        assert [leg["name"] for leg in json.loads(answer.stdout.splitlines()[0])["legs"]] == ["den", "attic"]
        assert swarmctl("stop", "--config", config).stdout == f"stopped attic#{first.id[-6:]}\n"
        assert run("peerd", "--state-dir", folder, "--blocks=3:9").returncode == 1  # and so is not remembered

        again = start("--state-dir", folder)
        [own] = (peer for peer in status_at(again).peers if peer.id == first.id)
        assert (own.name, own.blocks, own.max_length) == ("attic", Blocks(3, 6), 99)
        assert "--max-length 99" in again.log and "missing_blocks" not in again.log
        assert issuer.invite[:50] not in again.log + member.log


async def test_an_embedded_peer_follows_and_comes_back(swarm, tmp_path):
    [first] = swarm.start("0:3")
    async with run_peer(
        join=first.invite, blocks=Blocks(3, 6), listen="127.0.0.1:0", state_dir=tmp_path
    ) as peer:
        assert status_at(first).ready
    async with run_peer(state_dir=tmp_path) as again:
        assert (again.id, again.blocks) == (peer.id, Blocks(3, 6))
