"""A family that the tests add: each entry of `blocks` changes the config for one block."""

from dataclasses import replace

from peerd.engine.native.family import Family
from peerd.engine.native.models.qwen import qwen3
from peerd.engine.native.parts import Attention, Block, GatedMlp


def block(config):
    attention = replace(Attention.of(config), head_norms=config["model_type"] == "qwen3")
    window = config.get("sliding_window", attention.window)
    return Block(replace(attention, window=window), GatedMlp.of(config))


FAMILY = Family(
    lambda config: [block(config | changes) for changes in config["blocks"]],
    qwen3.NAMES,
    defaults={"blocks": None, "intermediate_size": None, "max_position_embeddings": 2048},
    fixed={},
)
