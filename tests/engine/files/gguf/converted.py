"""Tiny random models of each family, as llama.cpp's own converter writes them, held in memory."""

import contextlib
import functools
import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench.llama.build import source
from tests.engine.files.gguf.in_memory import InMemory
from tests.engine.native.families.rows import ROWS
from tests.engine.native.families.test_rows import IDS, save_random

# Rows are whole blocks of the older types. Unlike heads here, Granite's and Phi's must fill the width.
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 24}
_FILLING = {"head_dim": 16}
_EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}
_QWEN3_5 = {"linear_num_value_heads": 6, "linear_value_head_dim": 16, "mtp_num_hidden_layers": 1}
_ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    _ORIGINAL: 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 128, "rope_theta": 5000.0}


def _like(row, *changes):
    return functools.reduce(dict.__or__, changes, ROWS[row] | _SIZES)


# A file cannot tell what llama.cpp fixes for a family, so these have that as the published models do.
FAMILIES = {
    "llama 3": _like("llama", {"rope_parameters": _LLAMA3 | {"rope_theta": 500.0}}),
    "mistral": _like("mistral", {"sliding_window": None, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    "mixtral": _like("mixtral", {"sliding_window": None}),
    "ministral 3": _like(
        "ministral 3",
        {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "granite": _like("granite", _FILLING),
    "granitemoe": _like("granitemoe", _FILLING),
    "phi-3": _like("phi-3", _FILLING, {_ORIGINAL: 4096}),
    "phi-4 mini": _like("phi-4 mini", _FILLING),
    "qwen2": _like("qwen2", {"rope_parameters": _YARN | {"beta_fast": 8.0}}),
    "qwen2_moe": _like("qwen2_moe", _EXPERTS),
    "qwen3": _like("llama", {"model_type": "qwen3", "tie_word_embeddings": True}),
    "qwen3_moe": _like(
        "qwen3_moe", _EXPERTS, {"num_experts": 12, "num_experts_per_tok": 3, "mlp_only_layers": []}
    ),
    "qwen3.5": _like("qwen3.5", _QWEN3_5),
    "qwen3.5-moe": _like("qwen3.5-moe", _QWEN3_5, _EXPERTS),
    "gemma 3": _like(
        "gemma 3", {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 24}
    ),
    "gemma 4": _like("gemma 4", {"head_dim": 6}),
    "gpt_oss": _like("gpt_oss", {"swiglu_limit": 7.0}),
}


class Converted(NamedTuple):
    file: InMemory
    model: torch.nn.Module
    logits: np.ndarray  # of `IDS`, from transformers in float32


@functools.cache
def converted(family, **options):
    """`options` are the converter's."""
    config = FAMILIES[family]
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_random(folder, config | {"architectures": [architecture]})
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        list_tokens(folder, config["vocab_size"])
        file = _read(convert(folder, folder / "model.gguf", **options))
    return Converted(file, model, model.requires_grad_(False)(torch.tensor([IDS])).logits[0].numpy())


def list_tokens(folder, count):
    """Gemma's converter counts them."""
    vocabulary = {"model": {"vocab": list(range(count))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


def convert(folder, target, *, vocabulary=lambda converter: None, **options):
    """In float32. `vocabulary` stands in for the converter's own step, which knows only published ones."""
    config = json.loads((folder / "config.json").read_text())
    with _converter() as (conversion, its_gguf):
        kind = conversion.get_model_class(config["architectures"][0])
        converter = kind(folder, its_gguf.LlamaFileType.ALL_F32, target, eager=True, **options)
        inner = getattr(converter, "impl", converter)
        inner.set_vocab = lambda: vocabulary(inner)
        converter.write()
    return target


_its_modules = {}


@contextlib.contextmanager
def _converter():
    """It needs its own, newer `gguf` package, which no other code may see."""

    def swap(modules):
        names = [name for name in sys.modules if name.partition(".")[0] in ("gguf", "conversion")]
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return taken

    path, sys.path = sys.path, [str(source()), str(source() / "gguf-py"), *sys.path]
    ours = swap(_its_modules)
    try:
        yield importlib.import_module("conversion"), importlib.import_module("gguf")
    finally:
        _its_modules.update(swap(ours))
        sys.path = path


def _read(path):
    reader = gguf.GGUFReader(path)
    return InMemory(
        {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")},
        {tensor.name: ("F32", np.array(tensor.data)) for tensor in reader.tensors},
    )
