"""A GPU that the installed torch cannot use is left unused or refused, with the way out."""

import pytest
import torch

from peerd.engine.choice import EngineOptions
from peerd.engine.hardware.devices import CPU, choose_devices, unused_gpus
from peerd.engine.hardware.torch_builds import runs_on
from peerd.protocol.errors import SetupError
from tests.engine.driving import checkpoint_of
from tests.engine.hardware.pretending import GIB, pretend_machine


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_75 sm_80 compute_120", (6, 1), False),
        ("sm_75 sm_80", (7, 0), False),
        ("sm_75 sm_86", (8, 9), True),
        ("sm_86 sm_90", (12, 0), False),
        ("sm_86 compute_90", (12, 0), True),
        ("sm_90a", (9, 0), True),
        ("sm_100a compute_100a", (10, 3), False),
        ("sm_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
    ],
)
def test_machine_code_serves_its_major_version_and_ptx_all_later_ones(built, capability, runs):
    assert runs_on(built.split(), capability) == runs


@pytest.mark.parametrize(
    ("driver", "cuda", "capability", "reason", "fix"),
    [
        (580, "13.0", (6, 1), "no code for its compute capability, 6.1", "+cu126 --index-url"),
        (580, "13.0", (3, 5), "no code for its compute capability, 3.5", "GGUF"),
        (550, "13.0", None, "its driver, 550, is too old", "ubuntu-drivers"),
        (470, None, None, "its driver, 470, is too old", "ubuntu-drivers"),
        (580, "13.0", None, "CUDA does not start: Error 804", "nvidia-smi"),
        (580, None, None, "built without CUDA", "+cu130 --index-url"),
        (550, None, None, "built without CUDA", "+cu126 --index-url"),
    ],
)
def test_a_card_that_torch_cannot_use_is_explained(
    tiny, monkeypatch, tmp_path, driver, cuda, capability, reason, fix
):
    def start():
        raise RuntimeError("Error 804. And much more.")

    pretend_machine(monkeypatch, tmp_path, driver=driver)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", start)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (8 * GIB, 8 * GIB))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    model = checkpoint_of(tiny), EngineOptions(1)

    assert choose_devices(["auto"], *model) == [CPU]
    (unused,) = unused_gpus(["auto"], [CPU], *model)
    assert reason in unused.reason and fix in unused.fix
    with pytest.raises(SetupError) as refusal:
        choose_devices(["cuda"], *model)
    assert f"{unused.reason}. {unused.fix}" in str(refusal.value)
    assert unused_gpus(["cpu"], [CPU], *model) == []
