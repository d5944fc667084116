"""What a GGUF model's headers mean, and which are refused."""

import json
import math
import re

import numpy as np
import pytest
from hypothesis import given, strategies

from peerd.engine import native
from peerd.engine.files.gguf.config import config_of
from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.files.gguf.storage import Storage
from peerd.engine.files.gguf.weights import tensors_of_span
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.files.gguf.in_memory import NAME, InMemory, plain_llama
from tests.protocol.seeded import seeded

LLAMA = plain_llama()
ONES = np.ones(8, np.float32)


def declined(file):
    return native.declines(json.loads(json.dumps(file.config)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", ["llama"]),
        ("general.architecture", "\x1b[2J"),
        ("llama.block_count", 2**32 - 1),
        ("llama.block_count", 0),
        ("llama.block_count", True),
        ("llama.block_count", [1, 2]),
        ("llama.nextn_predict_layers", 2),
        ("llama.context_length", "long"),
        ("llama.embedding_length", 2**40),
        ("llama.attention.head_count", [4] * 100_000),
        ("llama.attention.key_length", 2**24),
        ("llama.attention.layer_norm_rms_epsilon", float("nan")),
        ("llama.attention.causal", False),
        ("llama.rope.freq_base", -1.0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_absurd_key_is_refused_by_name(key, value):
    with pytest.raises(SetupError, match=rf"{NAME}.*{re.escape(key.removeprefix('general.'))}") as refusal:
        _ = LLAMA.changed({key: value}).config
    assert len(str(refusal.value)) < 400 and str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.head_count", [4, 2]),
        ("llama.attention.sliding_window", 100),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.attention.rope_pattern", [True, False]),
        ("llama.expert_count", 8),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.rope.scaling.attn_factor", 1.2),
        ("llama.a_key_from_the_future", 1),
        ("prism.hadamard.version", 1),
    ],
    ids=str,
)
def test_the_kernel_declines_a_key_that_would_change_the_answer(key, value):
    file = LLAMA.changed({key: value})
    assert declined(file) == f"it does not support {key!r} = {value!r}"
    assert file.checkpoint().info == LLAMA.checkpoint().info


def test_any_architecture_opens_with_its_sizes_and_the_tensors_of_its_text():
    file = plain_llama(blocks=3).changed({"{}.nextn_predict_layers": 1}, {"v.blk.0.attn_q.weight": ONES})
    file = file.respelled(("llama", "deepseek2"))
    assert declined(file) == "it lacks the architecture 'deepseek2'"
    assert file.checkpoint().info == LLAMA.checkpoint().info
    assert Storage.of(file.config).tensors == Storage.of(LLAMA.config).tensors


def test_long_rope_limits_the_context_whichever_engine_runs_it():
    factors = {f"rope_factors_{kind}.weight": ONES for kind in ("short", "long")}
    file = LLAMA.changed({"{}.rope.scaling.original_context_length": 128}, factors)
    other = file.respelled(("llama", "phimoe"))
    assert declined(file) is None and file.checkpoint().info == other.checkpoint().info
    assert other.checkpoint().info != LLAMA.checkpoint().info
    for each in (file, other):
        assert factors.keys() <= set(tensors_of_span(each.config, each.contents, Blocks(1, 2)))


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("nomic-bert-moe", "an encoder"),
        ("gemma-embedding", "an encoder"),
        ("t5", "an encoder-decoder"),
        ("llada", "a diffusion"),
        ("qwen3tts", "a model of speech"),
        ("eagle3", "a draft"),
    ],
)
def test_what_is_no_causal_language_model_is_refused(architecture, kind):
    with pytest.raises(SetupError, match=f"'{architecture}', and is {kind}.* Use a causal"):
        _ = LLAMA.respelled(("llama", architecture)).config


@pytest.mark.parametrize(
    ("block", "tied", "ends"),
    [
        (0, False, "token_embd.weight"),
        (1, True, ""),
        (2, True, "token_embd.weight output_norm.weight output_hc_fn.weight"),
        (2, False, "output.weight output_norm.weight output_hc_fn.weight"),
    ],
)
def test_a_span_needs_its_blocks_its_ends_and_what_all_blocks_share(block, tied, ends):
    shared = {"rope_freqs.weight", "token_embd_norm.weight", "per_layer_token_embd.weight"}
    others = [*shared, "output_hc_fn.weight", "mm.0.bias", *([] if tied else ["output.weight"])]
    file = plain_llama(blocks=4).changed({"{}.nextn_predict_layers": 1}, dict.fromkeys(others, ONES))
    own = {name for name in file.tensors if name.startswith(f"blk.{block}.")}
    needed = tensors_of_span(file.config, file.contents, Blocks(block, block + 1))
    assert set(needed) == own | shared | set(ends.split())


@pytest.mark.parametrize("key", ["llama.block_count", "llama.attention.layer_norm_rms_epsilon"])
def test_a_missing_key_is_named(key):
    with pytest.raises(SetupError, match=f"lacks the key {key}"):
        _ = LLAMA.changed({key: None}).config


def test_keys_and_tensors_that_change_nothing_are_ignored():
    keys = {
        "{}.attention.head_count_kv": [4, 4],
        "{}.attention.causal": True,
        "{}.attention.sliding_window": 512,
        "{}.expert_count": 0,
        "{}.rope.scaling.type": "none",
        "{}.rope.scaling.factor": 4.0,
        "{}.vision.block_count": 27,
        "quantize.imatrix.file": "imatrix.dat",
    }
    other = LLAMA.changed(keys, {"v.blk.0.attn_q.weight": ONES, "mm.0.bias": ONES})
    assert other.config == LLAMA.config


def test_the_old_key_for_linear_scaling_is_read():
    rope = LLAMA.changed({"{}.rope.scale_linear": 4.0}).config["rope_parameters"]
    assert rope == {"rope_type": "linear", "factor": 4, "rope_theta": 10_000}


@pytest.mark.parametrize("tensor", ["output.bias", "cls.output.weight", "blk.2.attn_q.weight", "blk.01.x"])
def test_a_tensor_that_belongs_to_no_block_or_end_is_named(tensor):
    assert declined(LLAMA.changed(tensors={tensor: ONES})) == f"it would not use the tensor '{tensor}'"


def test_text_from_the_file_cannot_drive_a_terminal():
    for file in (
        LLAMA.changed({"{}.\x1b[2J": "\n\x1b[2J" * 999}),
        LLAMA.changed(tensors={"\x1b[2J\n": ONES}),
    ):
        assert declined(file).isprintable()


def of_type(kind, size=1, shape=(64, 256)):
    return Tensor(kind, shape, 0, 0, size)


def test_an_empty_tensor_of_rope_is_refused():
    tensors = LLAMA.contents.tensors | {"rope_freqs.weight": of_type("F32", 0, (2**63, 0))}
    with pytest.raises(SetupError, match="fits no head"):
        config_of(NAME, Contents(LLAMA.metadata, tensors))


SIZES = strategies.sampled_from([0, 1, 2, 3, 16, 32, 63, 64, 96, 256, 2**20, 2**32, 2**63])
KEYS = [*LLAMA.metadata, "llama.attention.head_count_kv", "llama.attention.key_length", "llama.expert_count"]
KEYS += [f"llama.rope.{key}" for key in ("dimension_count", "freq_base", "scaling.factor", "scaling.type")]
VALUES = SIZES | strategies.floats() | strategies.lists(SIZES, max_size=3) | strategies.just("yarn")
TENSORS = strategies.builds(
    lambda kind, shape: of_type(kind, math.prod(shape), tuple(shape)),
    strategies.sampled_from(["F32", "Q8_0", "Q4_K"]),
    strategies.lists(SIZES, max_size=4),
)


@seeded(500)
@given(
    strategies.dictionaries(strategies.sampled_from(KEYS), VALUES, max_size=2),
    strategies.dictionaries(strategies.sampled_from(list(LLAMA.tensors)), TENSORS, max_size=1),
)
def test_any_keys_and_shapes_are_refused_or_can_be_sized(keys, tensors):
    try:
        sizes = native.footprint(
            config_of(NAME, Contents(LLAMA.metadata | keys, LLAMA.contents.tensors | tensors))
        )
    except SetupError as refusal:
        assert str(refusal).isprintable() and (keys or tensors)
    else:
        assert sizes.weights(Blocks(0, 1)) > 0


def config_with(file_type=None, **tensors):
    """`tensors` replace block 0's."""
    contents = LLAMA.changed({"general.file_type": file_type}).contents
    own = {f"blk.0.{name}.weight": tensor for name, tensor in tensors.items()}
    return config_of(NAME, Contents(contents.metadata, contents.tensors | own))


def test_a_type_that_the_kernel_lacks_is_named():
    assert native.declines(config_with(ffn_up=of_type("IQ2_XXS"))) == "it lacks the type IQ2_XXS"
    with pytest.raises(SetupError, match=r"cannot have the shape \(96, 64\) in Q4_K"):
        config_with(ffn_up=of_type("Q4_K", shape=(96, 64)))


@pytest.mark.parametrize(
    ("file_type", "types", "name"),
    [
        (15, ["Q4_K", "Q6_K"], "Q4_K_M"),
        (19, ["IQ2_XXS", "Q2_K"], "IQ2_XXS"),
        (38, ["MXFP4", "Q8_0"], "MXFP4_MOE"),
        (15, ["Q5_0", "Q8_0"], "Q8_0"),  # the name is wrong
        (1, ["F16", "MXFP4"], "MXFP4"),  # as gpt-oss is converted
        (None, ["Q6_K", "Q5_K"], "Q5_K"),
        ("Q4_K_M", ["F32", "BF16"], "BF16"),
    ],
)
def test_a_quantisation_is_named_only_after_what_the_file_holds(file_type, types, name):
    config = config_with(file_type, ffn_gate=of_type(types[0], 10**6), ffn_up=of_type(types[1], 10**7))
    assert Storage.of(json.loads(json.dumps(config))).quantization == name


def gemma3(blocks, keys):
    file = LLAMA.respelled(("llama", "gemma3"))
    return file.changed({"{}.block_count": blocks, "{}.attention.sliding_window": 64, **keys}).config


def test_only_gemma_3_of_62_blocks_scales_queries_by_its_width():
    sizes = {"{}.attention.key_length": 32}
    assert [gemma3(blocks, sizes)["query_pre_attn_scalar"] for blocks in (48, 62)] == [32, 16]


def test_what_ollamas_gemma_3_files_leave_out_is_put_back():
    ollama = {"{}.mm.tokens_per_image": 256, "{}.attention.layer_norm_rms_epsilon": None}
    config = gemma3(34, ollama)
    assert config["rope_parameters"]["full_attention"] == {
        "rope_type": "linear",
        "factor": 8,
        "rope_theta": 1e6,
    }
    assert config["rms_norm_eps"] == 1e-6
    assert gemma3(34, {})["rope_parameters"]["full_attention"]["rope_type"] == "default"

    capped = {"{}.final_logit_softcapping": 30.0}
    assert gemma3(26, capped)["final_logit_softcapping"] == 30
    assert gemma3(26, capped | {"{}.rope.local.freq_base": 1e4})["final_logit_softcapping"] is None


def test_granite_without_rope_is_declined():
    file = LLAMA.respelled(("llama", "granite")).changed({"{}.logit_scale": 8.0})
    assert file.changed({"{}.rope.scaling.finetuned": True}).config == file.config
    assert "granite.rope.scaling.finetuned" in declined(file.changed({"{}.rope.scaling.finetuned": False}))


def test_a_file_without_tensors_is_refused():
    with pytest.raises(SetupError, match=r"lacks the tensor token_embd\.weight"):
        _ = InMemory(LLAMA.metadata, {}).config
