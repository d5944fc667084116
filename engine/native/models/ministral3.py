"""Ministral 3 and Devstral 2: Mistral whose queries grow with each multiple of the original context."""

import math
from dataclasses import replace

from peerd.engine.native.config_keys import Config, positive, size, table, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.parts import Attention, Block, GatedMlp

_ORIGINAL, _GROWTH = "original_max_position_embeddings", "llama_4_scaling_beta"
_MOST_MULTIPLES = 4096


def blocks(config: Config) -> list[Block]:
    rope = table(config, "rope_scaling") or table(config, "rope_parameters")
    period, growth = size(rope, _ORIGINAL), 0 if rope.get(_GROWTH) == 0 else positive(rope, _GROWTH)
    multiples = math.ceil(size(config, "max_position_embeddings") / period)
    if multiples > _MOST_MULTIPLES or config[_ORIGINAL] not in (period, None):
        raise unsupported(_ORIGINAL, period)
    scales = tuple(1 + growth * math.log(1 + multiple) for multiple in range(multiples))
    attention = replace(Attention.of(config), query_scales=scales, scale_period=period)
    mlp, slides = GatedMlp.of(config), config["sliding_window"] is not None
    return [Block(mixer, mlp) for mixer in attention.in_each_block(config, slides=slides)]


FAMILY = Family(
    blocks,
    llama.NAMES,
    defaults={
        "num_hidden_layers": 34,
        "vocab_size": 131_072,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    fixed={"architectures": (None, ["Ministral3ForCausalLM"])},
)
