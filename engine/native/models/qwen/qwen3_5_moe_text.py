"""Qwen3.5-MoE: Qwen3.5 with Qwen2-MoE's experts in every block."""

from peerd.engine.native.family import Family
from peerd.engine.native.models.qwen import qwen2_moe, qwen3_5_text

FAMILY = Family(
    lambda config: qwen3_5_text.blocks_with(config, qwen2_moe.experts(config)),
    qwen3_5_text.NAMES | qwen2_moe.EXPERT_NAMES,
    defaults={
        **qwen3_5_text.DEFAULTS,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    fixed={**qwen3_5_text.FIXED, "architectures": (None, ["Qwen3_5MoeForCausalLM"])},
    ends=lambda _: qwen3_5_text.ENDS,
)
