"""Mistral: Llama without biases, and with `sliding_window` in every block."""

from peerd.engine.native.config_keys import Config
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.parts import Attention, Block, GatedMlp


def blocks(config: Config) -> list[Block]:
    mlp, slides = GatedMlp.of(config), config["sliding_window"] is not None
    return [Block(mixer, mlp) for mixer in Attention.of(config).in_each_block(config, slides=slides)]


FAMILY = Family(
    blocks,
    llama.NAMES,
    defaults={
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "layer_types": None,  # transformers reads a config that has them as Ministral's
    },
    fixed={"architectures": (None, ["MistralForCausalLM"])},
)
