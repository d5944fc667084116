"""gpt-oss: attention with sinks and a window in every other block, and clamped experts, often in MXFP4."""

from collections.abc import Mapping
from dataclasses import replace

from peerd.engine.native.config_keys import Config, positive, size, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.parts import FULL, SLIDING, Attention, Block, Experts

NAMES = {
    **llama.NAMES,
    "attention.sink_scores": "model.layers.{}.self_attn.sinks",
    "experts.norm": "model.layers.{}.post_attention_layernorm",
    "experts.router": "model.layers.{}.mlp.router",
    "experts.stacked_gate_up": "model.layers.{}.mlp.experts.gate_up_proj",
    "experts.stacked_down": "model.layers.{}.mlp.experts.down_proj",
}

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_MXFP4_BLOCK = 32


def _has_mxfp4(config: Config) -> bool:
    packing = config["quantization_config"]
    if packing is None:
        return False
    whole = all(size(config, key) % _MXFP4_BLOCK == 0 for key in ("hidden_size", "intermediate_size"))
    if not (whole and isinstance(packing, Mapping) and packing.get("quant_method") == "mxfp4"):
        raise unsupported("quantization_config", packing)
    return True


def blocks(config: Config) -> list[Block]:
    if config["rope_parameters"] is None:
        config = {**config, "rope_parameters": _YARN}
    if config["layer_types"] is None:
        count = size(config, "num_hidden_layers")
        config = {**config, "layer_types": [FULL if block % 2 else SLIDING for block in range(count)]}
    experts = replace(
        Experts.of(config),
        bias=True,
        limit=positive(config, "swiglu_limit"),
        sharpness=positive(config, "swiglu_alpha"),
        interleaved=True,
        mxfp4=_has_mxfp4(config),
    )
    attention = replace(Attention.of(config), sinks=True)
    return [Block(mixer, experts) for mixer in attention.in_each_block(config, slides=True)]


FAMILY = Family(
    blocks,
    NAMES,
    defaults={
        "num_hidden_layers": 36,
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7,
        "swiglu_alpha": 1.702,
        "quantization_config": None,
    },
    fixed={"architectures": (None, ["GptOssForCausalLM"]), "num_experts": (None,)},
)
