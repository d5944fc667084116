"""The devices of a GGUF model, which are llama.cpp's."""

import pytest

from peerd.engine import llamacpp
from peerd.engine.choice import EngineOptions
from peerd.engine.files.gguf.storage import Storage
from peerd.engine.hardware import devices
from peerd.engine.hardware.devices import CPU, choose_devices, unused_gpus
from peerd.engine.hardware.spilling import expert_share, mixed_speed, most_cache
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, CacheShape, Footprint
from tests.engine.driving import checkpoint_of
from tests.engine.hardware.pretending import GIB, gpu, pretend_llamacpp, pretend_machine
from tests.tiny_gguf import save_tiny_gguf

GPUS = gpu("vulkan:0", 4 * GIB, shares_ram=True), gpu("vulkan:1", 8 * GIB), gpu("vulkan:2", 4 * GIB)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return checkpoint_of(save_tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf"))


@pytest.mark.parametrize(
    ("wanted", "path", "gpus", "spilling"),
    [
        ("auto", "auto", GPUS, {"vulkan:1": False, "vulkan:2": True}),
        ("auto", "auto", GPUS[:1], {"vulkan:0": False}),
        ("auto", "llamacpp", (), {"cpu": False}),
        ("auto", "native", GPUS, {"cpu": False}),
        ("vulkan", "auto", GPUS[1:2], {"vulkan:1": True}),
        ("vulkan:1,cpu", "auto", GPUS, {"vulkan:1": False, "cpu": False}),
    ],
)
def test_one_device_at_most_is_given_the_ram(checkpoint, monkeypatch, wanted, path, gpus, spilling):
    pretend_llamacpp(monkeypatch, *gpus)
    monkeypatch.setattr(devices, "WORKING_BYTES", 0)
    chosen = choose_devices(wanted.split(","), checkpoint, EngineOptions(1, path))
    assert {device.name: device.spills for device in chosen} == spilling


@pytest.mark.parametrize(
    ("wanted", "gpus", "message"),
    [
        ("vulkan:3", GPUS, "Choose from vulkan:0, vulkan:1, vulkan:2 and cpu."),
        ("cuda", GPUS, llamacpp.install_line("cuda")),
        ("vulkan", (), llamacpp.install_line("vulkan")),
        ("vulkan:0,cpu", GPUS, "share one memory"),
    ],
)
def test_a_gpu_that_llama_cpp_lacks_is_refused(checkpoint, monkeypatch, wanted, gpus, message):
    pretend_llamacpp(monkeypatch, *gpus)
    with pytest.raises(SetupError) as refusal:
        choose_devices(wanted.split(","), checkpoint, EngineOptions(1))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("machine", "unavailable", "name", "reason", "fix"),
    [
        ({"driver": 580}, "it is absent", "NVIDIA", "it is absent", llamacpp.install_line("cuda")),
        ({"driver": 580}, None, "NVIDIA", "without a GPU back end", llamacpp.install_line("cuda")),
        ({"driver": 470}, None, "NVIDIA", "470, is too old", "ubuntu-drivers"),
        ({"pci": [("0000:01:00.0", "0x10de", 0)]}, None, "NVIDIA", "driver is not loaded", "--gpus all"),
        ({"pci": [("0000:03:00.0", "0x1002", 8 * GIB)]}, "no", "AMD", "no", llamacpp.install_line("vulkan")),
        ({"pci": [("0000:03:00.0", "0x8086", 0)]}, "no", "Intel", "no", llamacpp.install_line("vulkan")),
    ],
)
def test_an_unused_gpu_is_explained_unless_its_owner_chose(
    checkpoint, monkeypatch, tmp_path, machine, unavailable, name, reason, fix
):
    pretend_machine(monkeypatch, tmp_path, **machine)
    pretend_llamacpp(monkeypatch, unavailable=unavailable)
    (unused,) = unused_gpus(["auto"], [CPU], checkpoint, EngineOptions(1))
    assert unused.name == name and reason in unused.reason and fix in unused.fix
    assert unused_gpus(["cpu"], [CPU], checkpoint, EngineOptions(1)) == []
    assert unused_gpus(["auto"], [CPU], checkpoint, EngineOptions(1, "native")) == []


def test_integrated_and_hidden_gpus_are_not_missed(checkpoint, monkeypatch, tmp_path):
    integrated = [("0000:00:02.0", "0x8086", 0), ("0000:0c:00.0", "0x1002", GIB // 2)]
    pretend_machine(monkeypatch, tmp_path, driver=580, pci=integrated)
    pretend_llamacpp(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unused_gpus(["auto"], [CPU], checkpoint, EngineOptions(1)) == []


def test_a_model_that_runs_only_whole_takes_one_gpu(checkpoint, monkeypatch):
    pretend_llamacpp(monkeypatch, *GPUS[::-1], gpu("vulkan:3", GIB // 2))
    monkeypatch.setattr(devices, "whole_only", lambda *_: "no cut is proven")
    (chosen,) = choose_devices(["auto"], checkpoint, EngineOptions(1))
    assert (chosen.name, chosen.spills) == ("vulkan:1", True)
    unused = {each.name: each.reason for each in unused_gpus([], [chosen], checkpoint, EngineOptions(1))}
    assert "no cut is proven" in unused["vulkan:2"] and "full" in unused["vulkan:3"]
    with pytest.raises(SetupError, match="Name one --device"):
        choose_devices(["vulkan:1", "vulkan:2"], checkpoint, EngineOptions(1))


@pytest.mark.parametrize(
    ("experts", "read", "own", "from_ram"),
    [(0, 100, 1000, 0), (0, 100, 250, 0.75), (0.9, 19, 550, 4.5 / 19), (0.9, 19, 50, 14 / 19)],
)
def test_a_spilled_spans_speed_counts_only_the_experts_that_a_token_reads(experts, read, own, from_ram):
    sizes = Footprint((100,) * 10, 0, 0, 0, CacheShape(1, 1), read)
    speed = mixed_speed(sizes, experts, own, memory=5000, gpu=500, ram=50)
    assert 1 / speed == pytest.approx(from_ram / 50 + (1 - from_ram) / 500)


def test_experts_are_weighed_in_bytes():
    tensors = {"blk.0.ffn_up_exps.weight": ("Q4_0", (4, 8, 32)), "blk.0.attn_q.weight": ("F16", (3, 32))}
    assert expert_share(Storage("Q4_0", tensors | {"output.weight": ("F32", (99, 32))})) == 0.75


def test_the_default_cache_pushes_no_weights_off_a_gpu_that_holds_them():
    sizes = Footprint((GIB,) * 8, 0, 0, 0, CacheShape(4096, 4))
    assert [most_cache(sizes, Blocks(0, 8), own * GIB) / GIB for own in (9, 6)] == [1, 3]
