"""Real peers with empty caches and no Hub, which get a model from its swarm."""

import json

import pytest

from bench.swarm import local_swarm
from peerd.client import connect
from tests.models import save_tiny_llama
from tests.product.harness import GREEDY, status_at, swarmctl, token_ids, wait_until
from tests.tiny_gguf import save_tiny_gguf

PROMPT = list(range(10, 20))
# In float32 the engines differ by far less than these models' best tokens do from their second.
ANSWER = GREEDY | {"max_new_tokens": 12, "repetition_penalty": 2.0, "speculate": False}


def machine(folder):
    return {"XDG_CACHE_HOME": str(folder), "HF_HOME": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize("engine", ["transformers", "llamacpp"])
async def test_followers_get_their_blocks_pass_them_on_and_return_alone(tmp_path, engine):
    if engine == "llamacpp":
        pytest.importorskip("llama_cpp")
        model = save_tiny_gguf(tmp_path / "model" / "tiny.gguf", "F32")
    else:
        model = save_tiny_llama(tmp_path / "model", blocks=4)
    size = sum(path.stat().st_size for path in (tmp_path / "model").iterdir())
    own, one_thread = machine(tmp_path / "second"), ("--threads", "1")
    with local_swarm(model) as swarm:
        founder = swarm.launch("0:4", *one_thread, environment=machine(tmp_path / "first")).wait_ready()
        async with connect(founder.invite) as client:
            expected = await token_ids(client, PROMPT, **ANSWER)
        second = swarm.launch("0:2", *one_thread, model="", environment=own).wait_ready()
        swarm.launch("2:4", *one_thread, model="", environment=machine(tmp_path / "third")).wait_ready()
        none, least, most = sorted(peer.received_weight_bytes for peer in status_at(founder).peers)
        assert none == 0 and 0.5 * size < least <= most < 0.55 * size  # with the tied embedding

        founder.kill()
        (tmp_path / "model").rename(tmp_path / "elsewhere")
        options = (*one_thread, "--engine", engine)
        last = swarm.launch("auto", *options, model="", environment=machine(tmp_path / "last")).wait_ready()
        refused = swarmctl("rm", model, environment=own)
        assert refused.returncode == 2 and "a running peer uses" in refused.stderr
        for peer in swarm.peers[1:3]:
            peer.kill()
        wait_until(lambda: [peer.id for peer in status_at(last).peers] == [last.id] and status_at(last).ready)
        async with connect(last.invite) as client:
            assert await token_ids(client, PROMPT, **ANSWER) == expected
        last.kill()
        second.launch()
        assert status_at(second.wait_ready()).peers[0].received_weight_bytes == 0

    (listed,) = json.loads(swarmctl("models", "--json", environment=own).stdout)["models"]
    assert (listed["name"], listed["in_use"]) == (str(model), False) and listed["bytes"] > size / 2
    assert (
        json.loads(swarmctl("rm", model, "--json", environment=own).stdout)["freed_bytes"] == listed["bytes"]
    )
    assert not any((tmp_path / "second" / "peerd" / "pieces").glob("*/*+*"))
