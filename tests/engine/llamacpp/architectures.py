"""Tiny random models of llama.cpp's architectures, with the keys that its own converter gives them."""

from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from tests.engine.files.gguf.converted import FAMILIES, convert, list_tokens
from tests.engine.native.families.test_rows import save_random

VOCABULARY, WINDOW = 131, 8

_SIZES = {
    "num_hidden_layers": 3,
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _ROUTED | {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
}
_LATENT = _SHARED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
_LITE = _LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1, "scoring_func": "softmax"}
_FEW = {"n_routed_experts": 3, "n_group": 1}
_INDEXED = _LATENT | {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 12}
_ERNIE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 48, "moe_num_shared_experts": 1}
_DELTA = {
    "num_hidden_layers": 5,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "partial_rotary_factor": 0.5,
}
_MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
_FALCON_MULTIPLIERS = [
    f"{place}_multiplier" for place in ("key", "attention_in", "attention_out", "ssm_in", "ssm_out")
]
_NEMOTRON = {
    "num_hidden_layers": 5,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
}
_LFM2 = {
    "num_hidden_layers": 5,
    "layer_types": ["conv", "conv", "full_attention", "conv", "full_attention"],
    "conv_L_cache": 3,
    "norm_eps": 1e-5,
}
_SLIDING = {"num_hidden_layers": 5, "sliding_window": WINDOW}
_GEMMA2 = _SLIDING | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 30.0, "head_dim": 32}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "full_attention"],
    "head_dim": 16,
    "global_head_dim": 32,
}
_SECTIONS = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}


def _new(model_type, *changes, **more):
    config = _SIZES | {"model_type": model_type}
    for change in (*changes, more):
        config |= change
    return config


def _unwindowed(blocks):
    return {"num_hidden_layers": blocks, "sliding_window": None, "layer_types": ["full_attention"] * blocks}


def _with_vision(model_type, *changes, **more):
    text = _new(f"{model_type}_text", *changes, rope_parameters=_SECTIONS, **more)
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0, 1]}
    return {"model_type": model_type, "text_config": text, "vision_config": vision}


# A name is llama.cpp's for the architecture, then what sets the model apart. Each holds a whole period of
# its patterns.
MODELS = {
    "cohere2": _new("cohere2", _SLIDING, rotary_pct=1.0),
    "command-r": _new("cohere", model_max_length=512),
    "deepseek2": _new("deepseek_v3", _LATENT, num_nextn_predict_layers=0),
    "deepseek32": _new("deepseek_v32", _INDEXED),
    "dots1": _new("dots1", _SHARED, num_key_value_heads=4),
    "ernie4_5": _new("ernie4_5"),
    "ernie4_5-moe": _new("ernie4_5_moe", _ERNIE, num_hidden_layers=4, moe_layer_start_index=2),
    "exaone4": _new("exaone4", _unwindowed(3)),
    "falcon-h1": _new("falcon_h1", _MAMBA, mamba_d_ssm=128, lm_head_multiplier=0.5, embedding_multiplier=2.0)
    | dict.fromkeys(_FALCON_MULTIPLIERS, 0.8)
    | {"mlp_multipliers": [0.7, 0.9], "ssm_multipliers": [0.9] * 5},
    "gemma2": _new("gemma2", _GEMMA2),
    "gemma3": FAMILIES["gemma 3"] | {"sliding_window": WINDOW},
    "gemma4": FAMILIES["gemma 4"] | _GEMMA4,
    "gemma4 with experts": FAMILIES["gemma 4"]
    | _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "glm-dsa": _new("glm_moe_dsa", _INDEXED),
    "glm4": _new("glm4", partial_rotary_factor=0.5),
    "glm4moe": _new("glm4_moe", _SHARED, partial_rotary_factor=0.5, num_nextn_predict_layers=1),
    "gpt-oss": FAMILIES["gpt_oss"] | {"sliding_window": WINDOW, "num_hidden_layers": 4},
    "granite": FAMILIES["granite"],
    "granitehybrid": _new(
        "granitemoehybrid",
        _MAMBA,
        _ROUTED,
        num_hidden_layers=4,
        layer_types=["mamba", "mamba", "attention", "mamba"],
        num_local_experts=4,
        shared_intermediate_size=48,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
    ),
    "granitemoe": FAMILIES["granitemoe"],
    "hunyuan-dense": _new("hunyuan_v1_dense"),
    "hunyuan-moe": _new("hunyuan_v1_moe", num_experts=4, moe_topk=[2] * 3, moe_intermediate_size=[96] * 3)
    | {"num_shared_expert": [1] * 3},
    "lfm2": _new("lfm2", _LFM2, block_ff_dim=96, block_auto_adjust_ff_dim=False),
    "lfm2moe": _new("lfm2_moe", _LFM2, _ROUTED, num_dense_layers=2, num_experts=4),
    "llama": FAMILIES["llama 3"],
    "llama with experts": FAMILIES["mixtral"],
    "mamba2": {"model_type": "mamba2", "num_hidden_layers": 3, "vocab_size": 144, "hidden_size": 64}
    | {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1},
    "minimax-m2": _new(
        "minimax_m2", num_experts_per_tok=2, num_local_experts=4, rotary_dim=8, scoring_func="sigmoid"
    ),
    "mistral3": FAMILIES["ministral 3"],
    "nemotron_h": _new("nemotron_h", _NEMOTRON, hybrid_override_pattern="M-M*-"),
    "nemotron_h_moe": _new(
        "nemotron_h",
        _SHARED,
        _NEMOTRON,
        hybrid_override_pattern="MEM*E",
        moe_latent_size=32,
        moe_shared_expert_intermediate_size=48,
    ),
    "olmo2": _new("olmo2"),
    "olmo2 with a window": _new("olmo3", _SLIDING),
    "olmoe": _new("olmoe", num_experts=4, num_experts_per_tok=2, num_key_value_heads=4),
    "phi3": FAMILIES["phi-4 mini"],
    "qwen2": FAMILIES["qwen2"] | {"head_dim": 16},
    "qwen2moe": FAMILIES["qwen2_moe"] | {"head_dim": 16},
    "qwen3": FAMILIES["qwen3"],
    "qwen35": FAMILIES["qwen3.5"] | _DELTA,
    "qwen35moe": FAMILIES["qwen3.5-moe"] | _DELTA,
    "qwen3moe": FAMILIES["qwen3_moe"],
    "qwen3next": _new("qwen3_next", _DELTA, _ROUTED, num_experts=4, shared_expert_intermediate_size=48)
    | {"mtp_num_hidden_layers": 1},
    "qwen3vl": _with_vision("qwen3_vl", num_hidden_layers=4),
    "qwen3vlmoe": _with_vision("qwen3_vl_moe", _ROUTED, num_experts=4),
    "seed_oss": _new("seed_oss"),
    "starcoder2": _new("starcoder2"),
}

# Where llama.cpp goes by the count of blocks: the model, and the cuts of each route to try.
DEEP = {
    "gemma3 as deep as the 27B": (MODELS["gemma3"] | {"num_hidden_layers": 62}, [(5, 6, 31)]),
    "gemma3 deeper than the 27B": (MODELS["gemma3"] | {"num_hidden_layers": 63}, [(1,)]),
    "gemma2 deeper than the 27B": (MODELS["gemma2"] | {"num_hidden_layers": 47}, [(1,)]),
    "deepseek2 as deep as the lite": (_new("deepseek_v2", _LITE, _FEW, num_hidden_layers=27), [(1,), (13,)]),
    "deepseek2 deeper than the lite": (MODELS["deepseek2"] | _FEW | {"num_hidden_layers": 28}, [(1,), (26,)]),
    "exaone4 deeper than the 32B": (_new("exaone4", _unwindowed(65)), [(1,)]),
}

# Each with a part of the reason.
UNCUTTABLE = {
    "command-r as deep as Command R+": (
        MODELS["command-r"] | {"num_hidden_layers": 64, "use_qk_norm": True},
        "64 blocks",
    ),
    "ernie4_5-moe with dense blocks between": (
        MODELS["ernie4_5-moe"] | {"moe_layer_interval": 2, "moe_layer_start_index": 3},
        "counting",
    ),
    "exaone4 as deep as the 32B": (
        _new("exaone4", num_hidden_layers=64, sliding_window=WINDOW, sliding_window_pattern=4),
        "64 blocks",
    ),
    "gemma2 as deep as the 27B": (MODELS["gemma2"] | {"num_hidden_layers": 46}, "46 blocks"),
    "gemma4 with embeddings for each block": (
        MODELS["gemma4"] | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
        "embedding of its own",
    ),
    "gemma4 with shared caches": (
        MODELS["gemma4"]
        | {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
        "caches",
    ),
    "glm-dsa with shared indexers": (
        MODELS["glm-dsa"] | {"indexer_types": ["full", "full", "shared", "full"]},
        "an earlier block chose",
    ),
    "smollm3": (_new("smollm3", num_hidden_layers=5), "architecture smollm3"),
}


def write(config, folder):
    """The path of the model's GGUF file."""
    if "vision_config" in config:
        kind, names = AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    else:
        kind, names = AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    config = config | {"architectures": [names[config["model_type"]]]}
    save_random(folder, config, kind)
    list_tokens(folder, config.get("text_config", config)["vocab_size"])
    if config["model_type"] == "qwen3_vl_moe":
        _transpose_experts(folder / "model.safetensors")
    # The defaults that transformers adds would make the converter take a dense Nemotron for one with experts.
    options = {"hparams": dict(config)} if config["model_type"] == "nemotron_h" else {}
    return convert(folder, folder / "model.gguf", vocabulary=only_a_count, **options)


def _transpose_experts(path):
    """As they are published."""
    tensors = load_file(path)
    save_file({name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}, path)


def only_a_count(converter):
    converter.gguf_writer.add_tokenizer_model("none")
    converter.gguf_writer.add_vocab_size(converter.hparams["vocab_size"])
