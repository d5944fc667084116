"""What a user can get wrong when starting a peer. Each ends in one message."""

import msgspec
import pytest

from peerd.protocol.membership.invite import parse_invite
from tests.models import save_tiny_llama
from tests.product.harness import run, status_at


@pytest.fixture
def refusal(tmp_path):
    def start(*arguments):
        defaults = ["--state-dir", tmp_path / "state", "--listen=127.0.0.1:0"]
        result = run("peerd", *defaults, *arguments, environment={"HF_HUB_OFFLINE": "1"})
        assert result.returncode in (1, 2) and result.stdout == ""
        [message] = result.stderr.splitlines()
        return message

    return start


@pytest.mark.parametrize(
    ("option", "parts"),
    [
        ("--blocks=4:2", ["--blocks", "4:2"]),
        ("--blocks=0:7", ["--blocks", "0:6"]),
        ("--attn-cache-size=3 goats", ["--attn-cache-size", "300MB"]),
        ("--attn-cache-size=300", ["--attn-cache-size", "300MB"]),
        ("--memory=1kB", ["--memory"]),
        ("--join=peerd1_abcdefghij", ["--join", "mistyped"]),
        ("--block=0:3", ["--blocks"]),
    ],
)
def test_a_bad_option_is_named_with_a_way_out(refusal, tiny_model, option, parts):
    message = refusal(tiny_model, option)
    assert all(part in message for part in parts), message


@pytest.mark.parametrize("model", ["nobody/no-such-model", "./no-such-folder"])
def test_an_unknown_model_is_named(refusal, model):
    assert model.removeprefix("./") in refusal(model)


def test_another_swarms_key_is_refused(refusal, tiny_model, tiny_pair):
    stranger = msgspec.structs.replace(parse_invite(tiny_pair.invite), key=bytes(32))
    message = refusal(tiny_model, "--join", stranger.encode())
    assert "does not share this swarm's key" in message
    assert status_at(tiny_pair.peers[0]).ready


def test_another_model_is_refused_with_both_named(refusal, tiny_model, tiny_pair, tmp_path):
    message = refusal(save_tiny_llama(tmp_path / "other-llama", seed=1), "--join", tiny_pair.invite)
    assert "other-llama" in message and tiny_model.name in message
    assert "Join without a model" in message
    assert len(status_at(tiny_pair.peers[0]).peers) == 2


def test_a_used_port_is_refused(refusal, tiny_model, tiny_pair):
    address = parse_invite(tiny_pair.invite).contact.addresses[0]
    message = refusal(tiny_model, f"--listen={address}")
    assert str(address.port) in message and "--listen" in message


def test_a_used_state_folder_is_refused_and_its_owner_carries_on(refusal, tiny_model, tiny_pair):
    owner = tiny_pair.peers[0]
    message = refusal(tiny_model, "--state-dir", owner.state_dir)
    assert f"process {owner.process.pid}" in message and "--state-dir" in message
    assert status_at(owner).ready
