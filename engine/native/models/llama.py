"""Llama: attention and a gated MLP, with biases if the config asks for them."""

from peerd.engine.native.config_keys import Config
from peerd.engine.native.family import Family
from peerd.engine.native.parts import Attention, Block, GatedMlp

NAMES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attention.norm": "model.layers.{}.input_layernorm",
    "attention.query": "model.layers.{}.self_attn.q_proj",
    "attention.key": "model.layers.{}.self_attn.k_proj",
    "attention.value": "model.layers.{}.self_attn.v_proj",
    "attention.output": "model.layers.{}.self_attn.o_proj",
    "gated_mlp.norm": "model.layers.{}.post_attention_layernorm",
    "gated_mlp.gate": "model.layers.{}.mlp.gate_proj",
    "gated_mlp.up": "model.layers.{}.mlp.up_proj",
    "gated_mlp.down": "model.layers.{}.mlp.down_proj",
}


def blocks(config: Config) -> list[Block]:
    mlp = GatedMlp.of(config)
    return [Block(mixer, mlp) for mixer in Attention.of(config).in_each_block(config)]


FAMILY = Family(
    blocks,
    NAMES,
    defaults={
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
    },
    fixed={"architectures": (None, ["LlamaForCausalLM"], ["LLaMAForCausalLM"])},
)
