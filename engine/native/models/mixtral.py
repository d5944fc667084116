"""Mixtral: Mistral with a mixture of experts in each block."""

from peerd.engine.native.config_keys import Config
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.parts import Attention, Block, Experts

NAMES = {
    **llama.NAMES,
    "experts.norm": "model.layers.{}.post_attention_layernorm",
    "experts.router": "model.layers.{}.block_sparse_moe.gate",
    "experts.gate": "model.layers.{}.block_sparse_moe.experts.{expert}.w1",
    "experts.up": "model.layers.{}.block_sparse_moe.experts.{expert}.w3",
    "experts.down": "model.layers.{}.block_sparse_moe.experts.{expert}.w2",
}


def blocks(config: Config) -> list[Block]:
    experts, slides = Experts.of(config), config["sliding_window"] is not None
    return [Block(mixer, experts) for mixer in Attention.of(config).in_each_block(config, slides=slides)]


FAMILY = Family(
    blocks,
    NAMES,
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    fixed={"architectures": (None, ["MixtralForCausalLM"]), "num_experts": (None,), "layer_types": (None,)},
)
