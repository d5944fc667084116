"""What the kernel declines, what it reads, and the memory that its weights take."""

import numpy as np
import psutil
import pytest

from peerd.engine import native
from peerd.engine.native.loading.packing import SLICE_BYTES
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.native.models import (
    CONFIG,
    FORMATS,
    WHOLE,
    RandomWeights,
    assert_same_bits,
    load,
    logits_of,
)

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "gemma2"),
        ("model_type", "gemma"),  # the name of a folder of families
        ("architectures", ["LlamaForSequenceClassification"]),
        ("hidden_act", "gelu"),
        ("attention_bias", "yes"),
        ("sliding_window", 4096),
        ("attention_chunk_size", 64),
        ("is_causal", False),
        ("layer_types", ["sliding_attention"] * 3),
        ("rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("rope_scaling", {"type": "longrope", "short_factor": [1] * 11, "long_factor": [2] * 12}),
        ("rope_scaling", {"type": "linear", "factor": 0}),
        ("rope_parameters", {"full_attention": {"rope_type": "default"}}),
        ("rope_parameters", {"rope_type": "llama3", "rope_theta": 5e5}),
        ("rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("rope_parameters", "default"),
        ("rope_theta", None),
        ("quantization_config", {"quant_method": "awq"}),
        ("num_key_value_heads", 4),
        ("head_dim", 7),
        ("hidden_size", "78"),
        ("vocab_size", 0),
        ("tie_word_embeddings", "no"),
    ],
)
def test_a_declined_config_names_its_key(key, value):
    assert key in native.declines(CONFIG | {key: value})


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mistral", "sliding_window", 0),
        ("qwen2", "layer_types", ["sliding_attention"] * 3),  # with the window switched off
        ("qwen3", "layer_types", ["full_attention"] * 2),
        ("qwen3", "layer_types", ["linear_attention"] * 3),
        ("qwen3", "architectures", ["Qwen2ForCausalLM"]),
        ("phi3", "intermediate_size", 101),
        ("phi3", "partial_rotary_factor", 0.3),
        ("phi3", "rope_scaling", {"type": "yarn", "factor": 2.0}),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", "linear"),
        ("gemma4_text", "hidden_size_per_layer_input", 256),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("gemma4_text", "enable_moe_block", True),
        ("gemma4_unified_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
    ],
)
def test_a_family_declines_what_it_would_not_honour(family, key, value):
    assert key in native.declines(CONFIG | {"model_type": family, key: value})


def test_unusable_tensors_matter_only_to_the_span_that_needs_them():
    weights = RandomWeights()
    weights.tensors[UP] = weights.tensors[UP].astype(np.int8)
    del weights.tensors[HEAD]
    assert native.declines_weights(weights, Blocks(0, 1)) is None
    assert f"{UP} in int8" in native.declines_weights(weights, Blocks(1, 2))
    assert HEAD in native.declines_weights(weights, Blocks(2, 3))


def test_a_wrong_shape_is_named():
    weights = RandomWeights()
    weights.tensors[UP] = weights.tensors[UP].T
    with pytest.raises(SetupError, match=rf"{UP} has the shape \(78, 101\)"):
        load(weights)


@pytest.mark.parametrize("option", [{"blocks": Blocks(2, 4)}, {"threads": 0}, {"variant": "mmx"}], ids=str)
def test_bad_options_are_refused(option):
    [value] = option.values()
    with pytest.raises(SetupError, match=str(value)):
        load(RandomWeights(), **option)


@pytest.mark.parametrize(
    ("tied", "block", "ends"),
    [
        (False, 0, {EMBEDDING}),
        (False, 1, set()),
        (False, 2, {HEAD, "model.norm.weight"}),
        (True, 2, {EMBEDDING, "model.norm.weight"}),
    ],
)
def test_a_span_reads_only_its_own_tensors(tied, block, ends):
    weights = RandomWeights(tie_word_embeddings=tied)
    load(weights, Blocks(block, block + 1))
    own = {name for name in weights.tensors if f".layers.{block}." in name}
    assert {name for name, _ in weights.reads} == own | ends


def test_a_head_stored_in_a_tied_checkpoint_is_used():
    weights = RandomWeights()
    expected = logits_of(load(weights), [1, 2])
    weights.config["tie_word_embeddings"] = True
    assert_same_bits(logits_of(load(weights), [1, 2]), expected)


@pytest.mark.parametrize(
    ("dtype", "tied", "name"),
    [
        ("bfloat16", True, "exact"),
        ("float32", False, "exact"),
        ("bfloat16", False, "int8"),
        ("bfloat16", True, "int4"),
    ],
)
def test_weights_arrive_in_slices_and_take_their_footprint(dtype, tied, name):
    formats = FORMATS[name]
    weights = RandomWeights(dtype, vocab_size=100_000, intermediate_size=10_000, tie_word_embeddings=tied)
    weights.tensors.setdefault(HEAD, weights.tensors[EMBEDDING].copy())
    reports = []
    before = psutil.Process().memory_info().rss
    backend = native.load(
        weights, WHOLE, threads=1, progress=lambda *report: reports.append(report), formats=formats
    )
    grown = psutil.Process().memory_info().rss - before

    footprint = native.footprint(weights.config, dtype, formats)
    assert grown == pytest.approx(footprint.weights(WHOLE), rel=0.1)
    assert footprint.cache == backend.info.cache
    assert max(size for _, size in weights.reads) <= SLICE_BYTES
    _, done, total = reports[-1]
    stored = sum(values.nbytes for name, values in weights.tensors.items() if not (tied and name == HEAD))
    assert 0.9 * stored < done == total <= stored
