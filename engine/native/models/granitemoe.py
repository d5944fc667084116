"""Granite MoE: Granite with a mixture of experts in each block."""

from peerd.engine.native.family import Family
from peerd.engine.native.models import granite, llama
from peerd.engine.native.parts import Experts

NAMES = {
    **llama.NAMES,
    "experts.norm": "model.layers.{}.post_attention_layernorm",
    "experts.router": "model.layers.{}.block_sparse_moe.router.layer",
    "experts.stacked_gate_up": "model.layers.{}.block_sparse_moe.input_linear.weight",
    "experts.stacked_down": "model.layers.{}.block_sparse_moe.output_linear.weight",
}

FAMILY = Family(
    lambda config: granite.scaled_blocks(config, Experts.of(config)),
    NAMES,
    defaults={**granite.DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2},
    fixed={"architectures": (None, ["GraniteMoeForCausalLM"])},
    ends=granite.ends,
)
