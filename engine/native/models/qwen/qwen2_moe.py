"""Qwen2-MoE and Qwen1.5-MoE: Qwen2 with a mixture of experts and a shared expert in most blocks."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config, flag, size
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.models.qwen import qwen3_moe
from peerd.engine.native.parts import Attention, Block, Experts

EXPERT_NAMES = {
    **qwen3_moe.EXPERT_NAMES,
    "experts.shared_router": "model.layers.{}.mlp.shared_expert_gate",
    "experts.shared_gate": "model.layers.{}.mlp.shared_expert.gate_proj",
    "experts.shared_up": "model.layers.{}.mlp.shared_expert.up_proj",
    "experts.shared_down": "model.layers.{}.mlp.shared_expert.down_proj",
}


def experts(config: Config) -> Experts:
    shared_inner = size(config, "shared_expert_intermediate_size")
    return replace(Experts.of(config, "moe_intermediate_size"), shared_inner=shared_inner)


def blocks(config: Config) -> list[Block]:
    attention = replace(Attention.of(config), input_bias=flag(config, "qkv_bias"))
    return qwen3_moe.sparse_blocks(config, attention.in_each_block(config), experts(config))


FAMILY = Family(
    blocks,
    llama.NAMES | EXPERT_NAMES,
    defaults={
        **qwen3_moe.DEFAULTS,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "layer_types": None,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    },
    fixed={
        "architectures": (None, ["Qwen2MoeForCausalLM"]),
        "use_sliding_window": (False, None),
        "num_local_experts": (None,),
    },
)
