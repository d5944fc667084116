"""What the release left on disk or in a user's notes still opens, with nothing lost."""

import shutil
import tempfile
from pathlib import Path

import msgspec
import pytest

from peerd.daemon.settings.peer_settings import load_settings
from tests.compatibility.asking import ask
from tests.compatibility.installations import CURRENT, RECORDED, locked
from tests.compatibility.recording import HUB_NAME, PEERS, REQUEST, put_in_hub_cache, recorded
from tests.models import save_tiny_llama
from tests.product.harness import wait_until

FIRST, SECOND = recorded("peers.json").values()


@pytest.fixture
def recorded_ports():
    """The tests of another checkout would take the same ones."""
    with locked(Path(tempfile.gettempdir()) / "peerd-recorded-ports.lock"):
        yield


@pytest.fixture
def returning(tiny_model, tmp_path, recorded_ports):
    """Starts a current peer on a copy of a recorded folder, and tells it only its model and blocks."""
    variables = put_in_hub_cache(tiny_model, tmp_path / "hub")

    def start(name):
        folder = shutil.copytree(RECORDED / name, tmp_path / name)
        return CURRENT.peer(HUB_NAME, folder, "--blocks", PEERS[name][0], **variables)

    return start


def test_a_swarm_returns_from_its_state_folders_and_its_invites_let_a_client_in(returning):
    with returning("first") as first, returning("second") as second:
        first.wait_ready()
        second.wait_ready()
        wait_until(lambda: CURRENT.status("--state-dir", first.state_dir)["ready"])

        # An invite holds the swarm's key, and its peer's identity and port.
        for peer in (FIRST, SECOND):
            assert CURRENT.status("--join", peer["invite"])["self"] == peer["id"]
        [answer] = ask(FIRST["invite"], REQUEST)
        assert answer["routes"] == [[FIRST["id"], SECOND["id"]]]
        assert answer["ids"] == recorded("tokens.json")["int8"]
        peers = CURRENT.status("--join", FIRST["invite"])["peers"]
        assert [peer["quantization"] for peer in peers] == ["int8", "int8"]


def test_a_state_folder_remembers_its_model(tmp_path, recorded_ports):
    other = save_tiny_llama(tmp_path / "other", seed=1)
    folder = shutil.copytree(RECORDED / "first", tmp_path / "first")
    with CURRENT.peer(other, folder) as peer, pytest.raises(RuntimeError, match=HUB_NAME):
        peer.wait_ready()


def plain(settings, names):
    return {
        name: msgspec.json.decode(msgspec.json.encode(getattr(settings, name), enc_hook=str))
        for name in names
    }


def test_every_option_of_a_config_file_takes_effect():
    settings = load_settings({}, {}, str(RECORDED / "joining.toml"))
    expected = {
        "model": str(RECORDED / "model"),
        "blocks": [2, 5],
        "listen": ["127.0.0.1", 17435],
        "announce": ["localhost", 17436],
        "state_dir": str(RECORDED / "state"),
        "memory": 3 * 2**29,
        "attn_cache_size": 300 * 10**6,
        "max_length": 1024,
        "device": ["cuda:1", "cpu"],
        "threads": 3,
        "engine": "native",
        "quantize": "int4",
        "cache_dtype": "float32",
        "draft": "owner/small",
        "adapter": [["poet", str(RECORDED / "poet")], ["sql", "owner/sql"]],
        "http": ["127.0.0.1", 17437],
        "api_key": "throwaway",
        "http_allow": ["http://localhost:3000", "host.docker.internal"],
        "log_level": "debug",
        "log_format": "json",
    }
    assert plain(settings, expected) == expected
    assert [invite.contact.peer for invite in settings.join] == [FIRST["id"]]


def test_the_other_ways_to_write_options_take_effect():
    settings = load_settings({}, {}, str(RECORDED / "founding.toml"))
    expected = {
        "model": "owner/model",
        "new_swarm": True,
        "blocks": None,
        "listen": ["::1", None],
        "memory": 314572800,
        "device": ["cpu"],
        "engine": "transformers",
        "quantize": "none",
        "cache_dtype": "float16",
        "adapter": [["poet", "owner/poet"]],
        "log_level": "warning",
    }
    assert plain(settings, expected) == expected
