"""Real peers and commands on a tiny GGUF model."""

import json

import pytest

from bench.swarm import local_swarm
from peerd.client import connect
from tests.engine.mock_hub import NAME, serve_hub
from tests.product.harness import launch_rigged, replace_held, rig, run, status_at, swarmctl, token_ids
from tests.tiny_gguf import put_in_ollama, save_tiny_gguf

PROMPT = list(range(10, 20))
SAMPLED = {"max_new_tokens": 30, "temperature": 1, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    save_tiny_gguf(folder / "tiny-Q8_0.gguf", "Q8_0")
    return save_tiny_gguf(folder / "tiny-F16.gguf", "F16")


async def test_copies_on_a_disk_the_hub_and_ollama_are_one_model_through_a_kill(file, tmp_path):
    put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/library/tiny/latest", model=file.read_bytes())
    with serve_hub(file.parent) as hub, local_swarm(file) as swarm:
        founder = launch_rigged(swarm, "0:2", "--draft", str(file)).wait_ready()
        swarm.model = f"hf.co/{NAME}:f16"
        fetcher = launch_rigged(swarm, "2:4", **hub.environment(tmp_path / "fetcher")).wait_ready()
        received = max(peer.received_weight_bytes for peer in status_at(fetcher).peers)
        assert 0.5 < received / file.stat().st_size < 0.55  # The tied embedding is needed at both ends.
        assert hub.sent < 20_000  # the header, which tells what that name means

        async with connect(founder.invite) as client:
            expected = await token_ids(client, PROMPT, **SAMPLED)
            rig(fetcher, hold=25)
            async with client.generate(PROMPT, **SAMPLED, speculate=False) as stream:
                swarm.model = "ollama:tiny"
                own = {"OLLAMA_MODELS": str(tmp_path / "ollama"), "XDG_CACHE_HOME": str(tmp_path / "spare")}
                replace_held(fetcher, launch_rigged(swarm, "2:4", **own))
                assert [token.id async for token in stream] == expected

        hub.requests.clear()
        fetcher.launch()
        assert {peer.quantization for peer in status_at(fetcher.wait_ready()).peers} == {"F16"}
        assert hub.requests == []

        options = ("--join", founder.invite, "--state-dir", tmp_path / "state", "--listen", "127.0.0.1:0")
        refused = run("peerd", f"{NAME}:Q8_0", *options, environment=hub.environment(tmp_path / "other"))
        assert refused.returncode == 1
        assert f"The swarm runs {file}" in refused.stderr and f"given {NAME}:Q8_0" in refused.stderr


def test_a_plan_for_a_model_on_the_hub_reads_only_its_header(file, tmp_path):
    with serve_hub(file.parent) as hub:
        memories = ("--memory", "4MB") * 2
        result = swarmctl("plan", f"{NAME}:F16", *memories, "--json", environment=hub.environment(tmp_path))
    plan = json.loads(result.stdout)
    (layout,) = plan["layouts"]
    assert (plan["fits"], plan["quantization"], plan["unsupported"], hub.sent < 20_000) == (
        True,
        "F16",
        {},
        True,
    )
    for machine in layout["machines"]:
        assert 0.5 < machine["download_bytes"] / file.stat().st_size < 0.55
        assert "--quantize" not in machine["command"]
    assert layout["machines"][0]["command"].startswith(f"peerd {NAME}:F16 ")


@pytest.mark.parametrize("option", [("--quantize", "int4"), ("--blocks", "0:99")])
def test_an_option_that_does_not_suit_the_file_is_refused_before_it_is_hashed(file, tmp_path, option):
    own = ("--state-dir", tmp_path / "state", "--listen", "127.0.0.1:0")
    refused = run("peerd", file, *option, *own, environment={"XDG_CACHE_HOME": str(tmp_path)})
    assert refused.returncode == 1 and option[0] in refused.stderr
    assert not (tmp_path / "peerd" / "facts").exists()
