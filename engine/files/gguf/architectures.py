"""What each of llama.cpp's architectures means, as the config of a transformers family.

A file leaves out what llama.cpp knows of its architecture, so that is here. Sizes that tensors show are taken
from them, as converters differ in the keys that they write. The engine finds the biases by itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from peerd.engine.files.gguf.hyperparameters import (
    LARGEST_HEAD,
    LONGEST,
    MOST_BLOCKS,
    MOST_EXPERTS,
    MOST_HEADS,
    WIDEST,
    Hyperparameters,
)
from peerd.engine.files.gguf.storage import EMBEDDING, HEAD

Config = dict[str, Any]

ROPE_FREQUENCIES, SHORT_FACTORS = "rope_freqs.weight", "rope_factors_short.weight"

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_CACHE_HEADS = "attention.head_count_kv"


def outline(file: Hyperparameters) -> Config:
    """What the file of any architecture says."""
    total = file.count("block_count", MOST_BLOCKS)
    guessing = file.count("nextn_predict_layers", total - 1, 0, least=0)  # last blocks that only guess ahead
    return {
        "num_hidden_layers": total - guessing,
        "max_position_embeddings": file.count("context_length", LONGEST),
        "vocab_size": file.length(-2, EMBEDDING, most=LONGEST),
        "hidden_size": file.count("embedding_length", WIDEST),
    }


def original_context(file: Hyperparameters, context: int) -> int:
    return file.count("rope.scaling.original_context_length", LONGEST, 0, least=0) or context


def _sizes(file: Hyperparameters, epsilon: float | None = None) -> Config:
    config, heads = outline(file), file.count("attention.head_count", MOST_HEADS)
    return config | {
        "num_attention_heads": heads,
        "head_dim": file.count("attention.key_length", LARGEST_HEAD, config["hidden_size"] // heads),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon", epsilon),
        "tie_word_embeddings": not file.has_tensor(HEAD),
        "pad_token_id": None,
    }


def _attention(
    file: Hyperparameters,
    *,
    epsilon: float | None = None,
    theta: float = 10_000,
    scaling: str = "linear",
    truncate: bool = True,
    partial: bool = False,
) -> Config:
    """The keyword arguments are the family's defaults. If `partial`, RoPE may turn a part of each head."""
    config = _sizes(file, epsilon)
    config["num_key_value_heads"] = file.count(_CACHE_HEADS, MOST_HEADS, config["num_attention_heads"])
    head_size, context = config["head_dim"], config["max_position_embeddings"]
    rope: Config = {"rope_type": "default", "rope_theta": file.number("rope.freq_base", theta)}
    if not partial:
        file.require("rope.dimension_count", head_size)
    if (turned := file.count("rope.dimension_count", head_size, head_size)) < head_size:
        rope["partial_rotary_factor"] = (turned + 0.5) / head_size  # whoever multiplies it back rounds down
    original = original_context(file, context)
    kind = file.value("rope.scaling.type", scaling)
    if kind not in ("", "default", "none", "linear", "yarn", "longrope"):
        raise file.declined("rope.scaling.type")
    if file.has_tensor(SHORT_FACTORS):
        ones = [1.0] * (turned // 2)  # that tensor divides the frequencies
        scale = file.number("rope.scaling.attn_factor", 1)
        rope |= {"rope_type": "longrope", "short_factor": ones, "long_factor": ones, _ORIGINAL: original}
        rope |= {"factor": max(context / original, 1), "attention_factor": scale}
        config[_ORIGINAL] = original
    elif (factor := file.number("rope.scaling.factor", 1)) != 1 and kind != "none":
        rope |= {"rope_type": "linear", "factor": factor}
        rope |= _yarn(file, original, truncate) if kind == "yarn" else {}
    return config | {"rope_parameters": rope}


def _yarn(file: Hyperparameters, original: int, truncate: bool) -> Config:
    rope: Config = {
        "rope_type": "yarn",
        _ORIGINAL: original,
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1),
    }
    if strength := file.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": strength}
    return rope if file.flag("rope.scaling.yarn_truncate", truncate) else rope | {"truncate": False}


def _window(file: Hyperparameters) -> int | None:
    return file.count(_WINDOW, LONGEST, 0, least=0) or None


def _unwindowed(file: Hyperparameters) -> Config:
    """llama.cpp has no window in these families, so nothing says which blocks would have one."""
    config = _attention(file)
    if (_window(file) or LONGEST) < config["max_position_embeddings"]:
        raise file.declined(_WINDOW)
    return config


def _layer_types(file: Hyperparameters, blocks: int, period: int) -> list[str]:
    """Unless the file lists the blocks that slide, all do but the last of each period."""
    if not isinstance(slides := file.value(_PATTERN, period), list):
        period = file.count(_PATTERN, MOST_BLOCKS, period, least=0)
        slides = [not period or (block + 1) % period for block in range(blocks)]
    if len(slides) != blocks or any(not isinstance(each, int) for each in slides):
        raise file.refusal(_PATTERN, "where peerd takes true or false for each block")
    return [_SLIDING if each else _FULL for each in slides]


def _mlp(file: Hyperparameters) -> Config:
    return {"intermediate_size": file.length(-1, "blk.0.ffn_down.weight")}


def _has_experts(file: Hyperparameters) -> bool:
    return file.has_tensor("blk.0.ffn_gate_inp.weight")


def _experts(
    file: Hyperparameters, count: str = "num_local_experts", size: str = "intermediate_size"
) -> Config:
    """`count` and `size` are the family's keys."""
    experts = file.count("expert_count", MOST_EXPERTS)
    return {
        count: experts,
        "num_experts_per_tok": file.count("expert_used_count", experts),
        size: file.length(-1, "blk.0.ffn_down_exps.weight", "blk.0.ffn_down.0.weight"),
    }


def _llama(file: Hyperparameters) -> Config:
    """Mistral and Mixtral go by this name too."""
    if _has_experts(file):
        return _unwindowed(file) | _experts(file) | {"model_type": "mixtral"}
    return _unwindowed(file) | _mlp(file) | {"model_type": "llama"}


def _mistral3(file: Hyperparameters) -> Config:
    config = _unwindowed(file) | _mlp(file)
    if not (growth := file.number("attention.temperature_scale", 0)):
        return config | {"model_type": "llama"}
    original = file.count("rope.scaling.original_context_length", LONGEST, config["max_position_embeddings"])
    config["rope_parameters"] |= {_ORIGINAL: original, "llama_4_scaling_beta": growth}
    return config | {"model_type": "ministral3"}


def _granite(file: Hyperparameters) -> Config:
    config = _unwindowed(file)
    if file.architecture == "granite":
        file.require("rope.scaling.finetuned", True)  # which here says whether there is RoPE at all
    config |= {
        "logits_scaling": file.number("logit_scale"),
        "embedding_multiplier": file.number("embedding_scale", 1),
        "residual_multiplier": file.number("residual_scale", 1),
        "attention_multiplier": file.number("attention.scale", config["head_dim"] ** -0.5),
    }
    if _has_experts(file):
        return config | _experts(file) | {"model_type": "granitemoe"}
    return config | _mlp(file) | {"model_type": "granite"}


def _phi3(file: Hyperparameters) -> Config:
    config = _attention(file, partial=True) | _mlp(file)
    return config | {"model_type": "phi3", "sliding_window": _window(file)}


def _qwen2(file: Hyperparameters) -> Config:
    return _unwindowed(file) | _mlp(file) | {"model_type": "qwen2"}


def _qwen3(file: Hyperparameters) -> Config:
    return _unwindowed(file) | _mlp(file) | {"model_type": "qwen3"}


def _qwen_experts(file: Hyperparameters, *, normalized: bool) -> Config:
    config = _unwindowed(file) | _experts(file, "num_experts", "moe_intermediate_size")
    return config | {"norm_topk_prob": file.flag("norm_top_k_prob", normalized)}


def _shared_expert(file: Hyperparameters) -> Config:
    return {"shared_expert_intermediate_size": file.length(-1, "blk.0.ffn_down_shexp.weight")}


def _qwen2_moe(file: Hyperparameters) -> Config:
    return _qwen_experts(file, normalized=False) | _shared_expert(file) | {"model_type": "qwen2_moe"}


def _qwen3_moe(file: Hyperparameters) -> Config:
    return _qwen_experts(file, normalized=True) | {"model_type": "qwen3_moe"}


def _qwen3_5(file: Hyperparameters) -> Config:
    config, value_heads = _attention(file, partial=True), file.count("ssm.time_step_rank", MOST_HEADS)
    recurrent = (file.has_tensor(f"blk.{block}.ssm_a") for block in range(config["num_hidden_layers"]))
    config |= {
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
        "layer_types": ["linear_attention" if each else _FULL for each in recurrent],
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel", LARGEST_HEAD),
        "linear_num_key_heads": file.count("ssm.group_count", MOST_HEADS),
        "linear_key_head_dim": file.count("ssm.state_size", LARGEST_HEAD),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.count("ssm.inner_size", value_heads * LARGEST_HEAD) // value_heads,
    }
    if not _has_experts(file):
        return config | _mlp(file) | {"model_type": "qwen3_5_text"}
    config |= _experts(file, "num_experts", "moe_intermediate_size") | _shared_expert(file)
    return config | {"model_type": "qwen3_5_moe_text"}


def _gpt_oss(file: Hyperparameters) -> Config:
    config = _attention(file, epsilon=1e-5, scaling="yarn", truncate=False) | _experts(file)
    file.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    # Ollama's first files held gate and up in one tensor, whose rows alternate.
    file.length(-1, "blk.0.ffn_gate_exps.weight")
    return config | {
        "model_type": "gpt_oss",
        "sliding_window": file.count(_WINDOW, LONGEST),
        "layer_types": _layer_types(file, config["num_hidden_layers"], period=2),
    }


def _gemma(file: Hyperparameters, global_rope: Config) -> Config:
    local_rope = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 10_000)}
    return _mlp(file) | {
        "rope_parameters": {_FULL: global_rope, _SLIDING: local_rope},
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
    }


def _gemma3(file: Hyperparameters) -> Config:
    config, window = _attention(file, epsilon=1e-6, theta=1_000_000), _window(file)
    blocks, rope = config["num_hidden_layers"], config["rope_parameters"]
    config |= _gemma(file, rope)
    # Google's sizes are known by their blocks: 26 for 1B, 34 for 4B, 48 for 12B and 62 for 27B.
    if file.by_ollama and window and window < config["max_position_embeddings"]:
        # Its first files of these have a cap that the models lack, and lack the scaling that they have.
        config |= {"final_logit_softcapping": None} if blocks == 26 else {}
        if blocks in (34, 48, 62) and rope["rope_type"] == "default":
            rope |= {"rope_type": "linear", "factor": 8.0}
    share_of_width = config["hidden_size"] // config["num_attention_heads"]
    kinds = _layer_types(file, blocks, period=6)
    return config | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": share_of_width if blocks == 62 else config["head_dim"],
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": kinds if window else [_FULL] * blocks,
    }


def _gemma4(file: Hyperparameters) -> Config:
    """Its plain keys are those of the global blocks."""
    config = _sizes(file)
    blocks, global_size = config["num_hidden_layers"], config["head_dim"]
    local_size = file.count("attention.key_length_swa", LARGEST_HEAD)
    file.require("rope.dimension_count", global_size)
    file.require("rope.dimension_count_swa", local_size)
    file.length(-1, ROPE_FREQUENCIES)  # which stops most of the global blocks' pairs
    kinds, cache_heads = _layer_types(file, blocks, period=6), file.counts(_CACHE_HEADS, MOST_HEADS, blocks)
    if kinds[-1] != _FULL:
        raise file.declined(_PATTERN)
    config |= _gemma(file, {"rope_type": "default", "rope_theta": file.number("rope.freq_base", 10_000)})
    values = (f"blk.{blocks - 1}.attn_{layer}.weight" for layer in ("v", "qkv"))
    return config | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "sliding_window": file.count(_WINDOW, LONGEST),
        "layer_types": kinds,
        "attention_k_eq_v": not any(map(file.has_tensor, values)),
        "head_dim": local_size,
        "num_key_value_heads": cache_heads[0],
        "per_layer_config": {
            str(block): {"head_dim": global_size, "num_key_value_heads": cache_heads[block]}
            for block, kind in enumerate(kinds)
            if kind == _FULL
        },
    }


class Conversion(NamedTuple):
    """How an architecture's keys are read, and what its converter does to tensors. See `Storage`."""

    config: Callable[[Hyperparameters], Config]
    paired_rows: bool = False
    tiled_heads: bool = False
    added_to_norms: int = 0


ARCHITECTURES = {
    "llama": Conversion(_llama, paired_rows=True),
    "mistral3": Conversion(_mistral3, paired_rows=True),
    "granite": Conversion(_granite, paired_rows=True),
    "granitemoe": Conversion(_granite, paired_rows=True),
    "phi3": Conversion(_phi3),
    "qwen2": Conversion(_qwen2),
    "qwen2moe": Conversion(_qwen2_moe),
    "qwen3": Conversion(_qwen3),
    "qwen3moe": Conversion(_qwen3_moe),
    "qwen3vl": Conversion(_qwen3),
    "qwen3vlmoe": Conversion(_qwen3_moe),
    "qwen35": Conversion(_qwen3_5, tiled_heads=True, added_to_norms=1),
    "qwen35moe": Conversion(_qwen3_5, tiled_heads=True, added_to_norms=1),
    "gemma3": Conversion(_gemma3, added_to_norms=1),
    "gemma4": Conversion(_gemma4),
    "gpt-oss": Conversion(_gpt_oss),
    "gptoss": Conversion(_gpt_oss),  # Ollama's
}
