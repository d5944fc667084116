import importlib.util
import subprocess
import sys

import pytest
import torch

from peerd.engine.choice import EngineOptions, choose_path
from peerd.engine.engines import footprint
from peerd.engine.hardware.devices import CPU, Device, choose_devices
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of
from tests.engine.hardware.pretending import GIB, pretend_machine


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    """A recent one with 8 GiB free, and an older one with 4."""
    pretend_machine(monkeypatch, tmp_path, driver=580)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: ((8 >> index) * GIB, 8 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_capability", {"cuda:0": (8, 6), "cuda:1": (7, 5)}.get)


def chosen(model, *wanted, **options):
    return choose_devices(wanted, checkpoint_of(model), EngineOptions(1, **options))


@pytest.mark.parametrize(
    ("wanted", "options", "names"),
    [
        (["auto"], {}, ["cuda:0", "cuda:1"]),
        (["auto"], {"quantize": "int4"}, ["cuda:0"]),
        (["auto"], {"path": "native"}, ["cpu"]),
        (["cuda:1", "cuda", "cpu"], {}, ["cuda:1", "cuda:0", "cpu"]),
    ],
)
def test_devices_are_chosen_among_those_that_can_run_the_options(tiny, two_gpus, wanted, options, names):
    assert [device.name for device in chosen(tiny, *wanted, **options)] == names


def test_some_of_a_gpus_memory_is_left_for_working(tiny, two_gpus):
    assert chosen(tiny, "cuda:1", "cpu") == [Device("cuda:1", 3 * GIB), CPU]


@pytest.mark.parametrize(
    ("wanted", "options", "message"),
    [
        ("cuda:2", {}, "no device cuda:2. Choose from cuda:0, cuda:1 and cpu"),
        ("gpu", {}, "There is no device 'gpu'"),
        ("cuda", {"path": "native"}, "only on the CPU"),
        ("cuda:1", {"quantize": "int4"}, "compute capability 8.0"),
    ],
)
def test_a_device_that_is_absent_or_unable_is_refused(tiny, two_gpus, wanted, options, message):
    with pytest.raises(SetupError, match=message):
        chosen(tiny, wanted, **options)


def test_without_torchao_only_the_cpu_quantises(tiny, two_gpus, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "torchao" else find(name))
    assert chosen(tiny, "auto", quantize="int8") == [CPU]
    with pytest.raises(SetupError, match=r"pip install torchao"):
        chosen(tiny, "cuda", quantize="int8")


def test_a_gpu_is_planned_for_in_sixteen_bits(tiny):
    checkpoint, options = checkpoint_of(tiny), EngineOptions(1, device="cuda:0")
    checkpoint.config["dtype"] = "float32"  # since the CPU too keeps 16-bit weights as they are
    assert choose_path(checkpoint, options) == ("transformers", None)
    gpu, cpu = footprint(checkpoint, options), footprint(checkpoint, EngineOptions(1, "transformers"))
    assert 2 * gpu.weights(Blocks(0, 6)) == cpu.weights(Blocks(0, 6))
    assert 2 * gpu.cache.block_bytes == cpu.cache.block_bytes


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac may have MPS")
def test_a_machine_without_a_gpu_is_answered_without_torch(tmp_path):
    program = """
import pathlib, sys, types
from peerd.engine.hardware import devices
devices.cards.ROOT, checkpoint = pathlib.Path(sys.argv[1]), types.SimpleNamespace(config={})
model = checkpoint, devices.EngineOptions(1)
(chosen,) = devices.choose_devices(["auto"], *model)
print(chosen.name, devices.unused_gpus(["auto"], [chosen], *model), "torch" in sys.modules)
devices.choose_devices(["cuda"], *model)
"""
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=False
    )
    assert result.stdout == "cpu [] False\n"
    assert "no device cuda, which needs a GPU" in result.stderr


def test_a_full_gpu_is_passed_over_and_one_that_is_not_wanted_is_not_touched(tiny, two_gpus, monkeypatch):
    asked = []

    def free_memory(index):
        asked.append(index)
        if index:
            raise RuntimeError("CUDA error: out of memory")
        return 8 * GIB, 8 * GIB

    monkeypatch.setattr(torch.cuda, "mem_get_info", free_memory)
    assert chosen(tiny, "cuda:0") == chosen(tiny, "auto") == [Device("cuda:0", 7 * GIB)]
    assert asked == [0, 0, 1]
