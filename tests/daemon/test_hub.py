"""Real peers, a mock Hub and a proxy."""

import signal

import pytest

from bench.swarm import clean_environment, local_swarm
from tests.engine.mock_hub import NAME, serve_hub, serve_proxy
from tests.models import save_tiny_llama
from tests.product.harness import events_of, status_at, swarmctl, wait_until


def test_a_proxy_never_matters_to_a_local_model_or_the_swarm(swarm, tiny_model):
    with serve_hub(tiny_model) as hub, serve_proxy(hub) as address:
        proxies = {name: "" for name in clean_environment() if name.lower().endswith("_proxy")}
        proxies |= {"ALL_PROXY": f"socks://{address}", "HTTPS_PROXY": f"socks4://{address}"}
        first = swarm.launch("0:3", environment=proxies).wait_ready()
        swarm.launch("3:6", "--engine", "transformers", environment=proxies).wait_ready()
        wait_until(lambda: status_at(first).ready)
        request = ("generate", "Once", "--max-new-tokens", 2, "--json", "--join", first.invite)
        assert events_of(swarmctl(*request, environment=proxies).stdout)[-1]["type"] == "done"
    assert hub.tunnels == []


@pytest.fixture
def hub(tiny_model):
    with serve_hub(tiny_model) as hub:
        yield hub


def test_a_peer_serves_the_revision_that_it_is_given(hub, tmp_path):
    hub.revisions["b" * 40], hub.refs = save_tiny_llama(tmp_path / "newer", blocks=1), {"v1": "a" * 40}
    with local_swarm(NAME) as swarm:
        peer = swarm.launch("none", "--revision", "v1", environment=hub.environment(tmp_path)).wait_ready()
        assert status_at(peer).blocks == 6


def test_ctrl_c_stops_a_peer_whose_download_has_stalled(hub, tmp_path):
    hub.pauses_after = 100_000
    with local_swarm(NAME) as swarm:
        peer = swarm.launch("0:6", environment=hub.environment(tmp_path))
        wait_until(lambda: hub.offsets)
        peer.process.send_signal(signal.SIGINT)
        assert (peer.process.wait(), "Traceback" in peer.log) == (0, False)
