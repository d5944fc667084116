"""The kernel gives the numbers that transformers gives in float32."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from peerd.engine.files.checkpoint import open_checkpoint
from tests.engine.native.models import RandomWeights, load, logits_of, some_ids
from tests.models import CHAT_MODEL


def reference_logits(weights, ids):
    model = LlamaForCausalLM(LlamaConfig.from_dict(dict(weights.config))).eval()
    tensors = {name: torch.from_numpy(weights.as_float32(name)) for name in weights.tensors}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict(tensors)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def heads(query, key_value, size, width):
    return {
        "num_attention_heads": query,
        "num_key_value_heads": key_value,
        "head_dim": size,
        "hidden_size": width,
    }


CASES = {
    "bfloat16": ("bfloat16", {}),
    "float16": ("float16", {}),
    "float32": ("float32", {}),
    "tied": ("bfloat16", {"tie_word_embeddings": True}),
    "odd width in bfloat16": ("bfloat16", heads(3, 1, 10, 45)),
    "odd width in float16": ("float16", heads(3, 3, 2, 45)),
    "heads of 64": ("bfloat16", heads(4, 4, 64, 128)),
    "heads of 80": ("float16", heads(2, 1, 80, 64)),
    "heads of 128": ("bfloat16", heads(4, 2, 128, 64)),
    "a group larger than a task": ("bfloat16", heads(50, 1, 4, 50)),
    "new RoPE keys": ("bfloat16", {"rope_parameters": {"rope_type": "default", "rope_theta": 321.0}}),
}


@pytest.mark.parametrize(("dtype", "changes"), CASES.values(), ids=CASES)
def test_random_models_agree(dtype, changes):
    weights, ids = RandomWeights(dtype, **changes), some_ids(300)
    np.testing.assert_allclose(logits_of(load(weights), ids), reference_logits(weights, ids), atol=3e-4)


def test_scores_and_gates_beyond_the_range_of_exp_agree():
    weights, ids = RandomWeights("float32", num_hidden_layers=1), some_ids(300)
    weights.tensors["model.layers.0.self_attn.q_proj.weight"] *= 30
    weights.tensors["model.layers.0.mlp.gate_proj.weight"] *= 100
    np.testing.assert_allclose(logits_of(load(weights), ids), reference_logits(weights, ids), atol=3e-3)


def test_a_real_model_agrees():
    checkpoint = open_checkpoint(CHAT_MODEL, progress=lambda *_: None)
    ids = np.random.default_rng(0).integers(checkpoint.info.vocabulary, size=70).tolist()
    actual = logits_of(load(checkpoint.weights(lambda *_: None)), ids)
    model = LlamaForCausalLM.from_pretrained(checkpoint.files["config.json"].parent, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert actual.argmax(axis=1).tolist() == expected.argmax(axis=1).tolist()
