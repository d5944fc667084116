"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value, and a window in the later blocks."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config, flag, size
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.parts import Attention, Block, GatedMlp

DEFAULTS = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}


def windowed(attention: Attention, config: Config) -> list[Attention]:
    """The window has a switch, and spares the first `max_window_layers`."""
    slides = flag(config, "use_sliding_window", False) and config["sliding_window"] is not None
    spared = size(config, "max_window_layers", least=0) if slides and config["layer_types"] is None else 0
    return attention.in_each_block(config, slides=slides, spared=spared)


def blocks(config: Config) -> list[Block]:
    attention, mlp = replace(Attention.of(config), input_bias=True), GatedMlp.of(config)
    return [Block(mixer, mlp) for mixer in windowed(attention, config)]


FAMILY = Family(
    blocks,
    llama.NAMES,
    DEFAULTS,
    fixed={"architectures": (None, ["Qwen2ForCausalLM"])},
)
