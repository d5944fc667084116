"""A whole file's logits from llama.cpp as anyone would call it, with nothing of ours between."""

import contextlib

import llama_cpp
import numpy as np


def logits_of(path, batches):
    """At every position. Each batch is a list of ids."""
    with contextlib.ExitStack() as stack:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        assert model
        stack.callback(llama_cpp.llama_model_free, model)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 256, 1, 1
        context = llama_cpp.llama_init_from_model(model, options)
        assert context
        stack.callback(llama_cpp.llama_free, context)
        batch = llama_cpp.llama_batch_init(max(map(len, batches)), 0, 1)
        stack.callback(llama_cpp.llama_batch_free, batch)
        vocabulary, rows = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)), []
        for ids in batches:
            batch.n_tokens = len(ids)
            for row, token in enumerate(ids):
                batch.token[row], batch.pos[row], batch.logits[row] = token, len(rows) + row, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
            assert llama_cpp.llama_decode(context, batch) == 0
            rows.extend(
                np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(ids), vocabulary)).copy()
            )
        return np.array(rows)
