"""Each family is read, and computed, as transformers does it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.config_keys import LARGEST_SIZE
from peerd.engine.native.layout import Layout
from tests.engine.native.models import (
    HALF_CACHE,
    INT8,
    QWEN2_WITH_A_WINDOW,
    QWEN3_WITH_EVERYTHING,
    WHOLE,
    RandomWeights,
    load,
    logits_of,
    some_ids,
    step,
)
from tests.models import save_tiny_tokenizer

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}

CASES = {
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "llama3 scaling": {"rope_scaling": LLAMA3 | {ORIGINAL: 128}},
    "linear scaling": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 321.0}},
    "qwen2 with its window off": {"model_type": "qwen2", **QWEN_WINDOW, "use_sliding_window": False},
    "qwen2 with a window in later blocks": {"model_type": "qwen2", **QWEN_WINDOW, "head_dim": 64},
    "qwen2 with layer types": QWEN2_WITH_A_WINDOW,
    "qwen3": {"model_type": "qwen3", "head_dim": 128},
    "qwen3 with heads of 256": {"model_type": "qwen3", **QWEN_WINDOW, "head_dim": 256},
    "qwen3 with everything": QWEN3_WITH_EVERYTHING,
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 80},
    "mistral with a window": {"model_type": "mistral", "sliding_window": 64, "head_dim": 96},
    "mistral with a window of one": {"model_type": "mistral", "sliding_window": 1},
    "mistral with layer types": {
        "model_type": "mistral",
        "sliding_window": 9,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
}


@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_a_checkpoint_agrees_through_a_rewind_and_a_copy(tmp_path, changes):
    weights, ids = RandomWeights("float32", **changes), some_ids(340)
    save_tiny_tokenizer(tmp_path)
    save_file(weights.tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(weights.config))
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()

    backend = load(open_checkpoint(str(tmp_path), progress=lambda *_: None).weights(lambda *_: None))
    state, copy = backend.new_state(WHOLE), backend.new_state(WHOLE)
    first = step(backend, state, 0, ids[:100] + some_ids(300, seed=1))[:100]
    rewound = step(backend, state, 100, ids[100:330])[:200]
    backend.copy_prefix(state, copy, 300)
    hidden = np.concatenate([first, rewound, step(backend, copy, 300, ids[300:])])
    np.testing.assert_allclose(backend.logits(hidden), expected, atol=3e-4)


CONFIGS = {
    **{f"{name} by default": {"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3")},
    "qwen's default window": {"model_type": "qwen3", "use_sliding_window": True},
    "null key-value heads": {"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": None},
    "llama 3.2": {
        "model_type": "llama",
        "rope_theta": 5e5,
        "rope_scaling": LLAMA3 | {"factor": 32.0, ORIGINAL: 8192},
    },
    "mistral nemo": {"model_type": "mistral", "hidden_size": 5120, "head_dim": 128, "sliding_window": None},
    "qwen2.5 for long texts": {
        "model_type": "qwen2",
        "rope_theta": 1e6,
        "rope_scaling": YARN | {ORIGINAL: 32768},
        "sliding_window": 131072,
        "use_sliding_window": False,
        "use_mrope": False,
    },
    **{
        f"yarn with {', '.join(options)}": {"model_type": "qwen3", "rope_parameters": YARN | options}
        for options in [
            {"rope_theta": 1e5},
            {"truncate": False, "beta_fast": 16, "beta_slow": 2},
            {"attention_factor": 0.8},
            {"mscale": 0.7},
            {"mscale": 0.7, "mscale_all_dim": 1.5},
            {ORIGINAL: 4},
            {"attn_factor": 0.88},  # which transformers ignores
        ]
    },
}


def read(config):
    """What the kernel makes of a config, in transformers' terms."""
    model = Architecture.of(config)
    attention, slots = model.blocks[0].mixer, [slot for part in Layout(model).block(0) for slot in part.slots]
    [epsilon] = {model.epsilon, *(part.epsilon for block in model.blocks for part in block)}
    return SimpleNamespace(
        block_tensors=lambda: {slot.name.removeprefix("model.layers.0."): slot.shape for slot in slots},
        vocabulary=model.vocabulary,
        epsilon=epsilon,
        heads=attention.heads,
        tied=model.tied,
        windows=[block.mixer.window for block in model.blocks],
        rope=SimpleNamespace(frequencies=attention.frequencies, scale=attention.rotation_scale),
    )


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs, ours = AutoConfig.from_pretrained(tmp_path), read(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    assert ours.block_tensors() == {
        name: each.shape for name, each in model.model.layers[0].named_parameters()
    }
    assert (ours.vocabulary, ours.epsilon) == (theirs.vocab_size, theirs.rms_norm_eps)
    assert (ours.heads, ours.tied) == (theirs.num_attention_heads, theirs.tie_word_embeddings)
    window = getattr(theirs, "sliding_window", None)
    windows = [getattr(layer.self_attn, "sliding_window", window) for layer in model.model.layers]
    assert list(ours.windows) == [each or LARGEST_SIZE for each in windows]
    rotary = type(model.model.rotary_emb)(theirs)
    np.testing.assert_allclose(ours.rope.frequencies, rotary.inv_freq, rtol=1e-6)
    assert ours.rope.scale == pytest.approx(rotary.attention_scaling)


def test_large_key_biases_cost_the_float16_cache_and_int8_nothing():
    def errors(bias):
        weights, ids = (
            RandomWeights("float32", model_type="qwen2", head_dim=64, rope_theta=1e6),
            some_ids(300),
        )
        for block in range(3):  # in the dimensions that turn slowest
            weights.tensors[f"model.layers.{block}.self_attn.k_proj.bias"].reshape(-1, 32)[:, -3:] = bias
        exact = logits_of(load(weights), ids)
        return np.array(
            [np.std(logits_of(load(weights, formats=each), ids) - exact) for each in (HALF_CACHE, INT8)]
        )

    assert (errors(400) < 1.5 * errors(0)).all()
