"""`swarmctl plan`, and the peers that its commands start."""

import json
import shlex
import shutil
from contextlib import ExitStack

import pytest

from bench.swarm import PeerProcess, clean_environment, program
from peerd.cli.commands.group import run_command
from peerd.engine import llamacpp
from tests.engine.hardware.pretending import pretend_llamacpp
from tests.engine.mock_hub import NAME, serve_hub
from tests.models import save_tiny_llama
from tests.product.harness import events_of, status_at, swarmctl, wait_until
from tests.tiny_gguf import save_tiny_gguf

# The sizes of Llama 3.1 8B: 16.06 GB in bfloat16.
LARGE = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def large(tmp_path):
    (folder := tmp_path / "Ann's model").mkdir()
    (folder / "config.json").write_text(json.dumps(LARGE))
    return folder


@pytest.fixture
def plan(capsys):
    def run(model, *memories, options=("--json",)):
        status = run_command(["plan", str(model), *(f"--memory={size}" for size in memories), *options])
        output = capsys.readouterr().out
        return status, json.loads(output) if "--json" in options else output

    return run


def test_planned_peers_cover_the_model_and_download_only_their_shards(tmp_path):
    folder = save_tiny_llama(tmp_path / "model", blocks=4, sharded=True, tied=False)
    with serve_hub(folder) as hub, ExitStack() as running:
        planner = hub.environment(tmp_path / "planner")
        result = swarmctl(
            "plan", NAME, "--memory", "6 MB", "--memory", "2.6MB", "--json", environment=planner
        )
        layout = json.loads(result.stdout)["layouts"][0]
        assert {path.rpartition("/")[2] for _, path in hub.requests} == {
            "tiny",
            "config.json",
            "model.safetensors.index.json",
        }
        peers, downloads = [], []
        for number, machine in enumerate(layout["machines"]):
            home = tmp_path / f"machine-{number}"
            joining = f"--join {peers[0].invite}" if peers else ""
            name, *words = shlex.split(machine["command"].replace("--pair", joining))
            command = [program(name), *words, "--listen", "127.0.0.1:0", "--state-dir", str(home / "state")]
            home.mkdir()
            hub.requests.clear()
            peers.append(PeerProcess(command, home / "state", clean_environment() | hub.environment(home)))
            running.callback(peers[-1].kill)
            peers[-1].wait_ready()
            downloads.append(hub.downloaded_weights())
            fetched = sum((folder / f"{file}.safetensors").stat().st_size for file in downloads[-1])
            assert fetched == machine["download_bytes"]
        assert downloads == [["block-0", "block-1", "block-2", "embedding"], ["block-3", "head"]]

        wait_until(lambda: status_at(peers[0]).ready)
        assert sorted(
            (peer.start, peer.end, peer.cache_total_bytes) for peer in status_at(peers[0]).peers
        ) == [(machine["start"], machine["end"], machine["cache_bytes"]) for machine in layout["machines"]]
        answer = swarmctl(
            "generate", "Once", "--max-new-tokens", 3, "--json", "--state-dir", peers[0].state_dir
        )
        assert events_of(answer.stdout)[-1]["type"] == "done"

        hub.refusal = (503, "")
        hub.requests.clear()
        peers[1].kill()
        peers[1].launch()
        peers[1].wait_ready()
        assert hub.requests == []


def test_a_config_alone_is_planned_at_each_quantisation(plan, large):
    status, answer = plan(large, "8GB", "4GB", "10MB")
    assert (status, answer["fits"], answer["quantization"]) == (0, True, "int8")
    exact, int8, int4 = answer["layouts"]
    assert (exact["fits"], round(exact["weights_bytes"], -7)) == (False, 12_050_000_000)
    assert int4["tokens"] > int8["tokens"] >= 2048
    first, second, idle = int8["machines"]
    assert shlex.split(first["command"])[:2] == ["peerd", str(large)]
    assert "--quantize int8 --listen 0.0.0.0" in first["command"]
    assert second["command"].startswith("peerd --blocks") and second["command"].endswith("int8 --pair")
    assert (idle["command"], second["download_bytes"]) == (None, None)
    _, text = plan(large, "8GB", "4GB", "10MB", options=())
    assert "fits as int8" in text and {first["command"], second["command"]} <= set(text.splitlines())
    assert "Keep --blocks for this much room" in text and "INVITE" not in text


def test_the_way_out_makes_it_fit(plan, large):
    status, text = plan(large, "2GB", "1GB", options=())
    assert (status, "does not fit" in text, "peerd " in text) == (1, True, False)
    advice = [line.split()[-1] for line in text.splitlines() if line.startswith("  ") and "--memory" in line]
    chosen = [plan(large, "2GB", "1GB", extra)[1]["quantization"] for extra in advice]
    assert chosen == ["none", "int8", "int4"]


def test_a_length_and_a_quantisation_can_be_asked_for(plan, large):
    options = ("--json", "--quantize", "int4", "--max-length", "65536")
    assert plan(large, "8GB", options=options)[0] == 1
    (layout,) = plan(large, "32GB", options=options)[1]["layouts"]
    assert layout["tokens"] == 65536
    assert layout["machines"][0]["command"].endswith("--quantize int4 --max-length 65536")


def test_only_the_quantisations_of_a_models_path_are_planned(plan, tmp_path):
    save_tiny_llama(tmp_path, blocks=1)
    _, answer = plan(tmp_path, "1GB", options=("--json", "--device", "mps"))
    (layout,) = answer["layouts"]
    assert (layout["quantization"], layout["path"]) == ("none", "transformers")
    assert layout["machines"][0]["command"].endswith("--memory 1GB --device mps")
    assert list(answer["unsupported"]) == ["int8", "int4"]


def test_a_gpu_is_planned_for_where_llama_cpp_is_not_installed(plan, tmp_path, monkeypatch):
    pretend_llamacpp(monkeypatch, unavailable="it is absent")
    status, text = plan(save_tiny_gguf(tmp_path / "tiny.gguf"), "1GB", options=("--device", "vulkan"))
    assert status == 0 and "--device vulkan:0" in text
    assert "llama.cpp runs it" in text and llamacpp.install_line("vulkan") in text


def test_a_model_that_cannot_be_cut_is_planned_on_one_machine(plan, tmp_path, monkeypatch):
    file, options = save_tiny_gguf(tmp_path / "tiny.gguf"), ("--json", "--device", "cuda")
    (alone,) = plan(file, "2KB", options=options)[1]["layouts"]
    most = alone["missing_bytes"] * 4 // 5
    assert plan(file, most, most, options=options)[0] == 0
    monkeypatch.setattr("peerd.daemon.planning.whole_only", lambda *_: "no cut is proven")
    status, answer = plan(file, most, most, options=options)
    assert status == 1 and "no cut is proven" in answer["notes"][0]
    (layout,) = plan(file, most, answer["layouts"][0]["missing_bytes"], options=options)[1]["layouts"]
    assert [(machine["start"], machine["end"]) for machine in layout["machines"]] == [(None, None), (0, 4)]


def test_a_single_file_on_this_disk_is_copied_whole_to_the_other_machines(plan, tiny_model):
    _, answer = plan(tiny_model, "8MB", "8MB")
    size = (tiny_model / "model.safetensors").stat().st_size
    assert [machine["download_bytes"] for machine in answer["layouts"][0]["machines"]] == [0, size]
    assert "download" not in plan(tiny_model, "8MB", "8MB", options=())[1]
    assert "one file" in answer["notes"][0]


def test_mistakes_are_named(plan, large, tmp_path):
    pickled = shutil.copytree(large, tmp_path / "pickled")
    (pickled / "pytorch_model.bin").touch()
    for model, memories, options, message in [
        (large, [], (), "--memory"),
        (large, ["16"], (), "Add a unit"),
        (large, ["lots"], (), "--memory cannot be"),
        (large, ["16GB"], ("--quantize", "int3"), "--quantize cannot be"),
        (large, ["16GB"], ("--max-length", "200000"), "above 131072"),
        (large, ["16GB"], ("--device", "vulkan"), "only GGUF models"),
        (pickled, ["16GB"], (), "pickled"),
        (tmp_path / "absent", ["16GB"], (), "no folder"),
    ]:
        status, error = plan(model, *memories, options=("--json", *options))
        assert (status, error["code"], message in error["message"]) == (2, "invalid_request", True), error


def test_a_plan_names_its_engine_and_counts_only_the_chosen_experts_for_speed(large, plan, monkeypatch):
    monkeypatch.setattr("peerd.daemon.planning.bytes_per_second", lambda *_: 4e10)
    _, dense = plan(large, "100GB", options=())
    assert (
        "The native kernel runs it." in dense and "about 2.5 tokens a second" in dense and "40 GB/s" in dense
    )

    def layout(experts):
        config = LARGE | {"model_type": "olmoe", "num_experts": experts, "num_experts_per_tok": 2}
        (large / "config.json").write_text(json.dumps(config))
        return plan(large, "1000GB")[1]["layouts"][0]

    few, many = layout(4), layout(16)
    assert many["weights_bytes"] > 3 * few["weights_bytes"]
    assert many["tokens_per_second"] == few["tokens_per_second"] > 0
    assert many["path"] == "transformers" and "olmoe" in many["declined"]
    assert "declines it: " in plan(large, "1000GB", options=())[1]


def test_gpt_oss_is_planned_in_bfloat16_though_its_config_names_no_dtype(large, plan):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "vocab_size": 201088}
    config |= {"max_position_embeddings": 131072, "quantization_config": {"quant_method": "mxfp4"}}
    (large / "config.json").write_text(json.dumps(config))
    assert plan(large, "16GB", options=("--json", "--max-length", "8000"))[1]["quantization"] == "none"
