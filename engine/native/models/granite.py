"""Granite: Llama with scales on the embedding, on attention's scores, on each part's output and on logits."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config, positive
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.parts import Attention, Block, Ends, GatedMlp, Part

DEFAULTS = {
    **llama.FAMILY.defaults,
    "embedding_multiplier": 1,
    "attention_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}


def scaled_blocks(config: Config, feed_forward: Part) -> list[Block]:
    scale = positive(config, "residual_multiplier")
    attention = replace(
        Attention.of(config), score_scale=positive(config, "attention_multiplier"), output_scale=scale
    )
    feed_forward = replace(feed_forward, output_scale=scale)
    return [Block(mixer, feed_forward) for mixer in attention.in_each_block(config)]


def ends(config: Config) -> Ends:
    return Ends(positive(config, "embedding_multiplier"), logit_divisor=positive(config, "logits_scaling"))


FAMILY = Family(
    lambda config: scaled_blocks(config, GatedMlp.of(config)),
    llama.NAMES,
    DEFAULTS,
    fixed={"architectures": (None, ["GraniteForCausalLM"])},
    ends=ends,
)
