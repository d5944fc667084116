"""Both address families, and more callers than file descriptors."""

import socket
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from peerd.client import connect
from peerd.daemon.open_files import WANTED_FILES
from peerd.daemon.state.folder import StateFolder
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import Invite, parse_invite
from tests.daemon.gateway.calling import url_of
from tests.daemon.hosts import peer_after
from tests.product.harness import GREEDY, PATIENCE_SECONDS, status_at, token_ids, wait_until


def get(url):
    return httpx.get(url, timeout=PATIENCE_SECONDS, trust_env=False)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
async def test_the_ipv6_wildcard_serves_both_families(tiny_model, tmp_path):
    options = ["--listen=[::]:0", "--no-lan", "--http=[::]:0", "--api-key=a-key-for-this-test"]
    with peer_after("", tiny_model, tmp_path / "state", *options) as peer:
        state = StateFolder(peer.state_dir).state
        for host in ("127.0.0.1", "::1"):
            gateway = Address(host, urlsplit(url_of(peer)).port)
            assert get(f"http://{gateway}/health").status_code == 200
            invite = Invite(state.swarm.key, Contact(peer.id, (Address(host, state.port),)))
            async with connect(invite.encode()) as client:
                assert len(await token_ids(client, "Once", max_new_tokens=2, **GREEDY)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads another process's limits")
def test_a_low_soft_limit_on_files_is_raised(tiny_model, tmp_path):
    with peer_after("ulimit -Sn 256", tiny_model, tmp_path / "state", "--blocks=none") as peer:
        soft, hard = psutil.Process(peer.process.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft == min(hard, WANTED_FILES)


async def test_at_a_hard_limit_on_files_callers_are_shed_and_the_peer_serves_on(tiny_model, tmp_path):
    with peer_after("ulimit -n 256", tiny_model, tmp_path / "state", "--http=127.0.0.1:0") as peer:
        [address], url = parse_invite(peer.invite).contact.addresses, url_of(peer)
        with ExitStack() as crowd:
            for port in [urlsplit(url).port] * 280 + [address.port] * 200:
                crowd.enter_context(socket.create_connection(("127.0.0.1", port)))
            refused = get(f"{url}/v1/models")
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "busy")
            assert status_at(peer).ready
            async with connect(peer.invite) as client:
                assert len(await token_ids(client, "Once", max_new_tokens=2, **GREEDY)) == 2
        wait_until(lambda: get(f"{url}/ready").status_code == 200)
        assert "Too many open files" not in peer.log
        assert "open files from 256 to 1120 with `ulimit -n`" in peer.log
