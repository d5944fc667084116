"""The configs, tensor names and packed weights of published checkpoints."""

import itertools
import re

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint, stored_footprint
from peerd.engine.files import checkpoint as checkpoint_module
from peerd.engine.torch import loader
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import checkpoint_of, load, quiet, split
from tests.engine.torch.checkpoints import (
    GEMMA3,
    SMALL,
    YARN,
    edit_config,
    edit_tensors,
    save_family,
    save_random,
    shard,
    whole_model,
)
from tests.engine.torch.routes import OTHER, TOKENS, assert_matches, in_chunks, load_spans, open_route, step

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_split_matches(folder, whole):
    assert_matches(in_chunks(open_route(split(folder, (0, 1, 3, 4), "auto")), TOKENS), whole, TOKENS)


@pytest.fixture
def fetched(monkeypatch):
    """The stems of the weight files that have been opened, and so would have been downloaded."""
    read_header, stems = checkpoint_module.read_header, set()
    monkeypatch.setattr(
        checkpoint_module, "read_header", lambda path: stems.add(path.stem) or read_header(path)
    )
    return stems


def test_multimodal_gemma3_runs_its_text_part_without_the_vision_shards(tmp_path, fetched):
    config = transformers.Gemma3Config(
        text_config=SMALL | GEMMA3, vision_config=VISION, mm_tokens_per_image=4
    )
    whole = whole_model(save_random(tmp_path, config))

    def file_of(name):
        text = re.match(r"language_model\.model\.(?:layers\.)?(\w+)", name)
        return text[1] if text else "vision"

    shard(tmp_path, file_of)
    engines = []
    for start, end, files in [
        (0, 1, {"embed_tokens", "0"}),
        (1, 3, {"1", "2"}),
        (3, 4, {"3", "norm", "embed_tokens"}),
    ]:
        fetched.clear()
        engines.append(load(tmp_path, start, end, "transformers"))
        assert fetched == files
    assert_matches(in_chunks(open_route(engines), TOKENS), whole, TOKENS)


def test_gemma3s_sparse_config_gets_its_familys_defaults(tmp_path):
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
    }
    published = {
        "model_type": "gemma3",
        "eos_token_id": [1, 106],
        "text_config": text,
        "vision_config": VISION,
    }
    edit_config(save_family(tmp_path, "gemma3"), lambda _: published)
    checkpoint = checkpoint_of(tmp_path)
    assert (checkpoint.info.blocks, checkpoint.info.vocabulary, checkpoint.info.context) == (
        34,
        262208,
        131072,
    )
    sizes = footprint(checkpoint, EngineOptions(1, device="cuda:0"))
    assert sizes.weights(Blocks(0, 34)) == 2 * 3_880_263_168  # the 4B model's text part


def test_blocks_that_predict_further_tokens_are_never_fetched(tmp_path, fetched):
    save_family(tmp_path, "deepseek_v3")
    extras = {"model.layers.4.eh_proj.weight", "mtp.layers.0.input_layernorm.weight", "mtp.fc.weight"}
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(32) for name in extras})
    shard(tmp_path, lambda name: "extras" if name in extras else "rest")
    load(tmp_path, 0, 4)
    assert fetched == {"rest"}


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("gpt2", lambda name: name.removeprefix("transformer.")),
        ("bloom", lambda name: name.removeprefix("transformer.")),
        ("gemma2", lambda name: name.replace("model.embed_tokens", "lm_head")),
    ],
)
def test_a_tied_matrix_reaches_both_ends_under_either_name(tmp_path, family, rename):
    whole = whole_model(save_family(tmp_path, family))
    edit_tensors(tmp_path, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    assert_split_matches(tmp_path, whole)


def test_a_span_loaded_block_by_block_is_the_same(tmp_path, monkeypatch):
    whole, load_part, held = whole_model(save_family(tmp_path, "deepseek_v3")), loader.load_part, []
    monkeypatch.setattr(loader, "GROUP_BYTES", 1)
    monkeypatch.setattr(loader, "load_part", lambda *each: held.append(each[2].count) or load_part(*each))
    assert_matches(step(open_route(load_spans(tmp_path, 0, 4)), TOKENS), whole, TOKENS)
    assert held == [1] * 4


def test_mxfp4_experts_are_unpacked(tmp_path):
    whole = whole_model(save_family(tmp_path, "gpt_oss"))

    def pack(tensors):
        for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            whole.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return tensors

    edit_tensors(tmp_path, pack)
    edit_config(tmp_path, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})
    assert_split_matches(tmp_path, whole)


@pytest.mark.parametrize(
    ("family", "tile"), [("deepseek_v3", [24, 12]), ("qwen3", [16, 16]), ("llama", None)]
)
def test_fp8_weights_are_unpacked(tmp_path, monkeypatch, family, tile):
    """DeepSeek-V3's tiles do not divide its matrices."""
    monkeypatch.setattr("peerd.engine.torch.tensors.READ_VALUES", 300)
    packed = {}

    def round_to_fp8(tensors):
        for name, weight in tensors.items():
            if re.search(r"_proj\w*\.weight$", name):
                rows, columns = tile or weight.shape
                scales = 0.002 + torch.rand(-(-weight.shape[0] // rows), -(-weight.shape[1] // columns)) / 100
                packed[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
                packed[f"{name}_scale_inv"] = scales if tile else scales.reshape(())
                for row, column in itertools.product(*map(range, scales.shape)):
                    part = (
                        slice(row * rows, (row + 1) * rows),
                        slice(column * columns, (column + 1) * columns),
                    )
                    packed[name][part] = (weight[part] / scales[row, column]).clamp(-448, 448)
                    weight[part] = packed[name][part].float() * scales[row, column]
        return tensors

    edit_tensors(save_family(tmp_path, family), round_to_fp8)
    whole = whole_model(tmp_path, disable_mmap=True)
    edit_tensors(tmp_path, lambda tensors: tensors | packed)
    packing = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": tile,
    }
    edit_config(tmp_path, lambda config: config | {"quantization_config": packing})
    assert_split_matches(tmp_path, whole)
    checkpoint, options = checkpoint_of(tmp_path), EngineOptions(1)
    assert stored_footprint(checkpoint, Blocks(0, 2), options, quiet) == footprint(checkpoint, options)
    edit_tensors(tmp_path, lambda tensors: {name: tensors[name] for name in tensors if "scale" not in name})
    with pytest.raises(SetupError, match="FP8 with no scales"):
        load(tmp_path, 1, 2)


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors"])
def test_other_quantised_checkpoints_are_refused_before_any_weights(tmp_path, fetched, method):
    save_family(tmp_path, "llama")
    edit_config(tmp_path, lambda config: config | {"quantization_config": {"quant_method": method}})
    with pytest.raises(SetupError, match=rf"\({method}\).*Use the 16-bit model.*--quantize"):
        checkpoint_of(tmp_path)
    assert not fetched


PER_LAYER = {
    "vocab_size_per_layer_input": 320,
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bert", {"intermediate_size": 48}, "attend to later ones"),
        ("gemma3n_text", PER_LAYER | {"num_kv_shared_layers": 0}, "more than one hidden state"),
        ("gemma4_text", PER_LAYER, "read the embedding too"),
    ],
)
def test_a_family_that_cannot_be_split_is_refused_before_any_weights(
    tmp_path, fetched, family, settings, reason
):
    save_family(tmp_path, family, **settings)
    with pytest.raises(SetupError, match=f"cannot be split: .*{reason}. Use a model of another family"):
        load(tmp_path, 1, 3)
    assert not fetched


@pytest.mark.parametrize("scaling", [LLAMA3, YARN], ids=["llama3", "yarn"])
def test_rope_scaling_is_right_in_the_old_and_the_new_spelling(tmp_path, scaling):
    whole = whole_model(save_family(tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 500.0}))
    assert_matches(in_chunks(open_route(load_spans(tmp_path, 0, 2, 4)), TOKENS), whole, TOKENS)
    older = {"type" if scaling is YARN and key == "rope_type" else key: scaling[key] for key in scaling}
    old = {"rope_scaling": older, "rope_theta": 500.0}
    edit_config(tmp_path, lambda config: {key: config[key] for key in config if "rope" not in key} | old)
    assert_matches(in_chunks(open_route(load_spans(tmp_path, 0, 2, 4)), TOKENS), whole, TOKENS)


LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [4.0] * 4}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"max_position_embeddings": 40, "rope_scaling": {"type": "dynamic", "factor": 4.0}}),
        ("phi3", {"original_max_position_embeddings": 40, "rope_scaling": LONGROPE}),
    ],
    ids=["dynamic", "longrope"],
)
def test_scaling_that_depends_on_the_length_is_capped_where_it_starts(tmp_path, family, settings):
    whole = whole_model(save_family(tmp_path, family, **settings))
    engines = load_spans(tmp_path, 0, 2, 4)
    route = open_route(engines)
    assert_matches(in_chunks(route, TOKENS), whole, TOKENS)
    with pytest.raises(ValueError, match="context of 40"):
        step(route, [*TOKENS, 5])
    assert_matches(step(open_route(engines), OTHER[:9]), whole, OTHER[:9])


def test_no_kernel_is_fetched_from_the_hub(tmp_path, monkeypatch):
    kernel = {"attn_implementation": "someone/attention", "_attn_implementation": "someone/attention"}
    edit_config(save_family(tmp_path, "gemma3"), lambda config: config | kernel)
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: pytest.fail("kernelized"))
    assert load(tmp_path, 0, 1, "transformers")._backend._model.config._attn_implementation == "sdpa"
