"""Loads a span's weights into llama.cpp, and looks tokens up in its embedding."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from peerd.engine.backend import Floats
from peerd.engine.llamacpp.inside.gpus import devices
from peerd.engine.llamacpp.inside.library import BufferOverride, Fill, LlamaError, ggml, hooks
from peerd.engine.llamacpp.messages import CHUNK_BYTES, EXPERTS, Load, Table

# Given an offset in the file and the most bytes that are wanted. It may give fewer.
ReadChunk = Callable[[int, int], NDArray[np.uint8]]


def load_model(load: Load, read: ReadChunk) -> Any:
    def fill(target: int, offset: int, size: int) -> int:
        data = read(offset, min(size, CHUNK_BYTES))
        ctypes.memmove(target, data.ctypes.data, len(data))
        return len(data)

    offload = load.offload
    device = devices().get(offload.device)
    if offload.device != "cpu" and not device:
        raise LlamaError(f"llama.cpp has no device {offload.device}")
    chosen, overrides = (ctypes.c_void_p * 2)(device), (BufferOverride * 2)()  # both end in null
    if offload.experts_in_ram:
        numbers = "|".join(map(str, range(offload.experts_in_ram)))
        pattern = rf"blk\.({numbers}){EXPERTS}"
        overrides[0] = BufferOverride(pattern.encode(), ggml.ggml_backend_cpu_buffer_type())
    params = llama_cpp.llama_model_default_params()
    params.devices, params.n_gpu_layers = ctypes.addressof(chosen), offload.layers
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    params.load_mode, params.lazy_mode = llama_cpp.LLAMA_LOAD_MODE_NONE, llama_cpp.LLAMA_LAZY_MODE_OFF

    callback = Fill(fill)
    stream = hooks.stream_open(callback, load.file_bytes, CHUNK_BYTES)
    model = llama_cpp.llama_model_load_from_file_ptr(stream, params)
    hooks.stream_close(stream)
    if not model:
        raise LlamaError("llama.cpp refused the model")
    return model


class Embedding:
    """Only the tail's model has the vocabulary, since llama.cpp makes logits for every row that we read."""

    def __init__(self, table: Table, width: int, loaded_at: int, read: ReadChunk) -> None:
        self._traits = ggml.ggml_get_type_traits(table.type).contents
        self._row_bytes = width // self._traits.block * self._traits.block_bytes
        self._address = loaded_at
        if table.offset is not None:
            self._copy, done = np.empty(table.rows * self._row_bytes, np.uint8), 0
            while done < len(self._copy):
                data = read(table.offset + done, min(CHUNK_BYTES, len(self._copy) - done))
                self._copy[done : (done := done + len(data))] = data
            self._address = self._copy.ctypes.data

    def look_up(self, ids: Sequence[int], rows: Floats) -> None:
        target, (step, _), width = rows.ctypes.data, rows.strides, rows.shape[1]
        for index, token in enumerate(ids):
            source = self._address + token * self._row_bytes
            if self._traits.to_float:
                self._traits.to_float(source, target + index * step, width)
            else:
                ctypes.memmove(target + index * step, source, self._row_bytes)
