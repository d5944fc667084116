"""llama.cpp's GPUs, by the names that `--device` takes."""

import ctypes
import re
import timeit

from peerd.engine.llamacpp.inside.library import ggml
from peerd.engine.llamacpp.messages import Gpu

_DISCRETE, _INTEGRATED = 1, 2
_PROBE_BYTES = 256 << 20
_PASSES = 3


def devices() -> dict[str, int]:
    found = {}
    for device in map(ggml.ggml_backend_dev_get, range(ggml.ggml_backend_dev_count())):
        if ggml.ggml_backend_dev_type(device) in (_DISCRETE, _INTEGRATED):
            name = ggml.ggml_backend_dev_name(device).decode().lower()
            kind, number = re.split(r"(?=\d*$)", name, maxsplit=1)
            kind = "cuda" if kind == "rocm" else kind  # as torch has it
            found["mps" if kind == "mtl" else f"{kind}:{number or 0}"] = device
    return found


def describe(name: str, device: int) -> Gpu:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ggml.ggml_backend_dev_memory(device, free, total)
    description = ggml.ggml_backend_dev_description(device).decode(errors="replace")
    shares_ram = name == "mps" or ggml.ggml_backend_dev_type(device) == _INTEGRATED
    return Gpu(name, description, free.value, shares_ram, _bytes_per_second(device))


def _bytes_per_second(device: int) -> float:
    """Of writing, which is near that of reading and needs no kernel."""
    buffer = ggml.ggml_backend_buft_alloc_buffer(ggml.ggml_backend_dev_buffer_type(device), _PROBE_BYTES)
    if not buffer:
        return 1.0
    seconds = timeit.repeat(lambda: ggml.ggml_backend_buffer_clear(buffer, 1), number=1, repeat=_PASSES)
    ggml.ggml_backend_buffer_free(buffer)
    return _PROBE_BYTES / min(seconds)
