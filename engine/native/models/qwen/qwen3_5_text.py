"""Qwen3.5: the gated delta rule in most blocks and gated attention in the rest, with norms of 1 + weight."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config, size, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.models.qwen import qwen3
from peerd.engine.native.parts import FULL, Attention, Block, DeltaRule, Ends, GatedMlp, Part

_LINEAR = "linear_attention"

NAMES = {
    **qwen3.NAMES,
    "delta_rule.norm": "model.layers.{}.input_layernorm",
    "delta_rule.input": "model.layers.{}.linear_attn.in_proj_qkv",
    "delta_rule.gate": "model.layers.{}.linear_attn.in_proj_z",
    "delta_rule.decay": "model.layers.{}.linear_attn.in_proj_a",
    "delta_rule.strength": "model.layers.{}.linear_attn.in_proj_b",
    "delta_rule.convolution": "model.layers.{}.linear_attn.conv1d",
    "delta_rule.log_decay_rate": "model.layers.{}.linear_attn.A_log",
    "delta_rule.negated_decay_rate": "model.layers.{}.linear_attn.A",  # only a GGUF file has it
    "delta_rule.decay_bias": "model.layers.{}.linear_attn.dt_bias",
    "delta_rule.result_norm": "model.layers.{}.linear_attn.norm",
    "delta_rule.output": "model.layers.{}.linear_attn.out_proj",
}

# The mixture of experts has these too.
DEFAULTS = {
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
FIXED = {"number_of_conv_states": (1,)}
ENDS = Ends(norm_offset=1)


def blocks_with(config: Config, feed_forward: Part) -> list[Block]:
    count, kinds = size(config, "num_hidden_layers"), config["layer_types"]
    if kinds is None:
        interval = size(config, "full_attention_interval")
        kinds = [_LINEAR if (block + 1) % interval else FULL for block in range(count)]
    if (
        not isinstance(kinds, list)
        or len(kinds) != count
        or any(kind not in (FULL, _LINEAR) for kind in kinds)
    ):
        raise unsupported("layer_types", kinds)
    mixers = {
        FULL: replace(Attention.of(config, partial_rope=True), head_norms=True, gated=True, norm_offset=1),
        _LINEAR: replace(DeltaRule.of(config), norm_offset=1),
    }
    feed_forward = replace(feed_forward, norm_offset=1)
    return [Block(mixers[kind], feed_forward) for kind in kinds]


FAMILY = Family(
    lambda config: blocks_with(config, GatedMlp.of(config)),
    NAMES,
    defaults={**DEFAULTS, "intermediate_size": 12_288, "num_key_value_heads": 4},
    fixed={**FIXED, "architectures": (None, ["Qwen3_5ForCausalLM"])},
    ends=lambda _: ENDS,
)
