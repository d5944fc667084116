"""Runs a few tokens through a model, to learn what no header says: its graph, and what a sequence costs."""

import ctypes
from collections import defaultdict
from contextlib import closing
from typing import Any, Literal, NamedTuple

import llama_cpp
import numpy as np

from peerd.engine.files.gguf.storage import EMBEDDING
from peerd.engine.llamacpp.inside.context import Context, Rows, Stretch
from peerd.engine.llamacpp.inside.library import COMPUTE_FLAG, LlamaError, Tensor, ggml
from peerd.engine.llamacpp.messages import BATCH_ROWS

_INT32 = 26


class Survey(NamedTuple):
    lookup: bytes  # the node that holds the embedding's rows
    first_input: bytes  # the node that block 0 takes
    table: int  # the address of the embedding
    cell_bytes: int  # for each position
    window_cell_bytes: int  # for each position of the window
    state_bytes: int  # whatever the length
    window: int
    recurrent: bool
    # Which sequences llama.cpp takes as one batch. It would split others, and reorder their rows.
    batches: Literal["any", "of one length", "none"]


class _Graph:
    def __init__(self) -> None:
        self.names: list[bytes] = []
        self.readers: dict[int, set[int]] = defaultdict(set)
        self.lookup: int | None = None
        self.table = 0
        self.passes = 0
        self.has_flash_attention = False
        self._by_address: dict[int, int] = {}
        self._by_name: dict[bytes, int] = {}

    def watch(self, node: Tensor) -> None:
        if not node.flags & COMPUTE_FLAG:
            return
        index = len(self.names)
        for source in (pointer.contents for pointer in node.sources if pointer):
            if source.name == EMBEDDING.encode() and node.sources[1].contents.type == _INT32:
                self.lookup, self.table, self.passes = index, source.data, self.passes + 1
            # Across devices a node reads a copy, named DEVICE#SOURCE#NUMBER.
            copied = self._by_name.get(source.name.split(b"#")[1], -1) if b"#" in source.name else -1
            self.readers[self._by_address.get(ctypes.addressof(source), copied)].add(index)
        self.has_flash_attention |= ggml.ggml_op_name(node.op) == b"FLASH_ATTN_EXT"
        self.names.append(node.name)
        self._by_address[ctypes.addressof(node)] = self._by_name[node.name] = index

    def first_input(self) -> bytes:
        """A block reads its input twice, to change it and to add that change to it."""
        assert self.lookup is not None
        node = self.lookup
        while len(self.readers[node]) == 1:
            [node] = self.readers[node]
        return self.names[node]


def survey(model: Any, threads: int) -> Survey:
    graph, unused, sizes = _Graph(), np.empty((1, 1), np.float32), []
    with closing(Context(model, threads, cells=BATCH_ROWS, sequences=3, watch=graph.watch)) as context:
        for position in range(2):
            context.run([Rows(0, position, 1)], Stretch(), unused)
            sizes.append([context.state_bytes(0, partial=partial) for partial in (False, True)])
            if graph.lookup is None:
                raise LlamaError("the model looks up no tokens")
            if not position:
                nodes = graph.names[graph.lookup], graph.first_input(), graph.table

        def is_one_pass(*batch: Rows) -> bool:
            before, ids = graph.passes, [0] * sum(rows.length for rows in batch)
            context.run(batch, Stretch(), unused, ids)
            return graph.passes == before + 1

        alike = is_one_pass(Rows(2, 0, 1), Rows(0, 2, 1))
        unlike = alike and is_one_pass(Rows(2, 1, 1), Rows(0, 3, 2))
    (whole, partial), (more_whole, more_partial) = sizes
    window_cell = more_partial - partial
    # A device that lacks flash attention for this model holds a whole batch's scores.
    scores = 0 if graph.has_flash_attention else 4 * BATCH_ROWS * llama_cpp.llama_model_n_head(model)
    return Survey(
        *nodes,
        cell_bytes=more_whole - whole - window_cell + scores * (more_whole > whole),
        window_cell_bytes=window_cell,
        state_bytes=partial - window_cell,
        window=llama_cpp.llama_model_n_swa(model) if window_cell else 0,
        recurrent=llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model),
        batches="any" if unlike else "of one length" if alike else "none",
    )
