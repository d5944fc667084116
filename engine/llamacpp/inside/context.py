"""A llama.cpp context, which runs batches through any stretch of its model's graph."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from peerd.engine.backend import Floats
from peerd.engine.llamacpp.inside.library import LlamaError, Tensor, ggml, hooks
from peerd.engine.llamacpp.messages import BATCH_ROWS


class Stretch(NamedTuple):
    """By the names of nodes. With no entry it begins at the tokens, and with no exit nothing is read."""

    entry: bytes = b""
    exit: bytes = b""
    stops: bool = True  # at the exit; otherwise it goes on to the logits


class Rows(NamedTuple):
    """Consecutive positions of one sequence."""

    sequence: int
    position: int
    length: int


class Context:
    def __init__(
        self,
        model: Any,
        threads: int,
        *,
        cells: int,
        sequences: int,
        full_windows: bool = False,
        watch: Callable[[Tensor], None] | None = None,
    ) -> None:
        """With `watch`, that sees each node, and the whole graph always runs."""
        self._gate = hooks.gate_new(ggml.ggml_backend_tensor_set, ggml.ggml_backend_tensor_get)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = cells, sequences, True
        params.n_batch = params.n_ubatch = BATCH_ROWS
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = full_windows
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
        callback = llama_cpp.ggml_backend_sched_eval_callback
        self._callback = ctypes.cast(hooks.gate_callback, callback)
        if watch:
            self._callback = callback(lambda node, *_: bool(watch(Tensor.from_address(node))))
        params.cb_eval, params.cb_eval_user_data = self._callback, self._gate
        self.handle: Any = llama_cpp.llama_init_from_model(model, params)
        if not self.handle:
            raise LlamaError(f"llama.cpp could not make a cache of {cells} tokens")
        self.memory: Any = llama_cpp.llama_get_memory(self.handle)
        self._batch: Any = llama_cpp.llama_batch_ext_init(self.handle)

    def run(self, batch: Sequence[Rows], stretch: Stretch, rows: Floats, ids: Sequence[int] = ()) -> None:
        """`rows` go in at the entry, and what reaches the exit replaces them. It must stay one batch."""
        self._fill(batch, ids or [0] * len(rows))
        hooks.gate_open(self._gate, *stretch, rows.ctypes.data, rows.nbytes)
        if status := llama_cpp.llama_process(self.handle, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch):
            raise LlamaError(f"llama.cpp refused a batch with status {status}")
        if not hooks.gate_passed(self._gate):
            raise LlamaError(f"the model's graph cannot be cut at {stretch.entry!r} and {stretch.exit!r}")

    def copy_logits(self, target: Floats) -> None:
        ctypes.memmove(target.ctypes.data, llama_cpp.llama_get_logits(self.handle), target.nbytes)

    def remove(self, sequence: int, start: int = 0) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self.memory, sequence, start, -1))

    def state_bytes(self, sequence: int, *, partial: bool) -> int:
        """The partial state is what cannot go back: recurrent states and windows."""
        return int(llama_cpp.llama_state_seq_get_size_ext(self.handle, sequence, int(partial)))

    def save_partial(self, sequence: int) -> Any:
        data = np.ctypeslib.as_ctypes(np.empty(self.state_bytes(sequence, partial=True), np.uint8))
        if not llama_cpp.llama_state_seq_get_data_ext(self.handle, data, len(data), sequence, 1):
            raise LlamaError("llama.cpp could not take a snapshot")
        return data

    def restore_partial(self, sequence: int, data: Any) -> None:
        if not llama_cpp.llama_state_seq_set_data_ext(self.handle, data, len(data), sequence, 1):
            raise LlamaError("llama.cpp could not go back to a snapshot")

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self.handle)
        hooks.gate_free(self._gate)

    def _fill(self, batch: Sequence[Rows], ids: Sequence[int]) -> None:
        """Every row is an output, since the last block computes no others."""
        llama_cpp.llama_batch_ext_clear(self._batch)
        position, index = llama_cpp.llama_pos(), 0
        for sequence, first, count in batch:
            for position.value in range(first, first + count):
                if llama_cpp.llama_batch_ext_add_token(self._batch, sequence, ids[index]) != index:
                    raise LlamaError("llama.cpp refused a token")
                llama_cpp.llama_batch_ext_set_pos(self._batch, index, position)
                llama_cpp.llama_batch_ext_set_output_logits(self._batch, index, True)
                index += 1
