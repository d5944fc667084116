"""Qwen3-MoE: Qwen3 with a mixture of experts in most blocks, and any window in all of them."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config, flag, size, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.models.qwen import qwen3
from peerd.engine.native.parts import Attention, Block, Experts, GatedMlp

EXPERT_NAMES = {
    "experts.norm": "model.layers.{}.post_attention_layernorm",
    "experts.router": "model.layers.{}.mlp.gate",
    "experts.gate": "model.layers.{}.mlp.experts.{expert}.gate_proj",
    "experts.up": "model.layers.{}.mlp.experts.{expert}.up_proj",
    "experts.down": "model.layers.{}.mlp.experts.{expert}.down_proj",
    "experts.stacked_gate_up": "model.layers.{}.mlp.experts.gate_up_proj",
    "experts.stacked_down": "model.layers.{}.mlp.experts.down_proj",
}

DEFAULTS = {
    "num_hidden_layers": 24,
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "norm_topk_prob": False,
}


def sparse_blocks(config: Config, mixers: list[Attention], experts: Experts) -> list[Block]:
    """Every `decoder_sparse_step`th block has experts, unless it is among `mlp_only_layers`."""
    experts, mlp = replace(experts, normalized=flag(config, "norm_topk_prob")), GatedMlp.of(config)
    step, dense = size(config, "decoder_sparse_step"), config["mlp_only_layers"] or []
    if not isinstance(dense, list):
        raise unsupported("mlp_only_layers", dense)
    return [
        Block(mixer, mlp if block in dense or (block + 1) % step else experts)
        for block, mixer in enumerate(mixers)
    ]


def blocks(config: Config) -> list[Block]:
    slides = flag(config, "use_sliding_window", False) and config["sliding_window"] is not None
    mixers = replace(Attention.of(config), head_norms=True).in_each_block(config, slides=slides)
    return sparse_blocks(config, mixers, Experts.of(config, "moe_intermediate_size"))


FAMILY = Family(
    blocks,
    qwen3.NAMES | EXPERT_NAMES,
    defaults={
        **DEFAULTS,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "use_sliding_window": False,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_local_experts": None,
        "num_experts_per_tok": 8,
    },
    fixed={"architectures": (None, ["Qwen3MoeForCausalLM"]), "layer_types": (None,)},
)
