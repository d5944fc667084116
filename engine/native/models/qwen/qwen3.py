"""Qwen3: Qwen2 with a norm on each query and key, and biases only if the config asks for them."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.models.qwen import qwen2
from peerd.engine.native.parts import Attention, Block, GatedMlp

NAMES = {
    **llama.NAMES,
    "attention.query_norm": "model.layers.{}.self_attn.q_norm",
    "attention.key_norm": "model.layers.{}.self_attn.k_norm",
}


def blocks(config: Config) -> list[Block]:
    attention, mlp = replace(Attention.of(config), head_norms=True), GatedMlp.of(config)
    return [Block(mixer, mlp) for mixer in qwen2.windowed(attention, config)]


FAMILY = Family(
    blocks,
    NAMES,
    defaults={**qwen2.DEFAULTS, "head_dim": 128, "attention_bias": False},
    fixed={"architectures": (None, ["Qwen3ForCausalLM"])},
)
