"""Stand-ins for GPUs: the files by which a machine shows them, and what llama.cpp says of them."""

from types import SimpleNamespace

from peerd.engine import llamacpp
from peerd.engine.hardware import cards

GIB = 1 << 30


def pretend_machine(monkeypatch, root, *, driver=None, pci=()):
    """`driver` is NVIDIA's version, and `pci` holds each card's slot, vendor id and memory."""
    files = {}
    if driver:
        version = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}.54.03  Tue Jun  6"
        files = {"dev/nvidiactl": "", "proc/driver/nvidia/version": version}
    for index, (slot, vendor, memory) in enumerate(pci):
        files |= {f"pci/{slot}/vendor": f"{vendor}\n", f"pci/{slot}/mem_info_vram_total": f"{memory}\n"}
        (card := root / f"sys/class/drm/card{index}").mkdir(parents=True)
        (card / "device").symlink_to(root / "pci" / slot)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cards, "ROOT", root)
    monkeypatch.setattr(cards, "is_apple_silicon", lambda: False)


def gpu(name, free_bytes, *, shares_ram=False):
    return SimpleNamespace(name=name, free_bytes=free_bytes, shares_ram=shares_ram, bytes_per_second=1e12)


def pretend_llamacpp(monkeypatch, *gpus, unavailable=None):
    monkeypatch.setattr(llamacpp, "unavailable", lambda: unavailable)
    monkeypatch.setattr(llamacpp, "gpus", lambda: list(gpus))
