"""Gemma 4, where its blocks stand alone: Gemma 3 with normed values, a scale after each block, and global
blocks with heads of their own. It declines blocks that share a cache, read the token ids or have experts."""

from dataclasses import replace
from functools import cache

from peerd.engine.native.config_keys import Config, flag, size, table, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.models.gemma import gemma3_text
from peerd.engine.native.parts import FULL, SLIDING, Attention, Block

NAMES = {**gemma3_text.NAMES, "gated_mlp.sum_scale": "model.layers.{}.layer_scalar"}

_ROPES = {
    SLIDING: {"rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}
_HEADS = ("head_dim", "num_key_value_heads")


def _heads(config: Config, block: int, kind: str) -> tuple[int, ...]:
    """Its `_HEADS`. Newer configs list the blocks that differ, and older ones name the global heads."""
    changes: Config = {}
    if config["per_layer_config"] is not ...:
        listed = table(config, "per_layer_config")
        changes = next((table(listed, key) for key in listed if key.isdecimal() and int(key) == block), {})
        if changes.keys() - _HEADS:
            raise unsupported("per_layer_config", changes)
    elif kind == FULL:
        changes = {"head_dim": size(config, "global_head_dim")}
        if flag(config, "attention_k_eq_v") and config["num_global_key_value_heads"] is not None:
            changes = {**changes, "num_key_value_heads": size(config, "num_global_key_value_heads")}
    return tuple(size({**config, **changes}, key) for key in _HEADS)


def blocks(config: Config) -> list[Block]:
    for key in ("hidden_size_per_layer_input", "rope_scaling"):
        if config.get(key):
            raise unsupported(key, config[key])

    @cache  # Blocks that are alike share their parts.
    def mixer(kind: str, heads: tuple[int, ...]) -> Attention:
        rope = table(table(config, "rope_parameters") or _ROPES, kind)
        if "rope_theta" not in rope:
            raise unsupported("rope_parameters", config["rope_parameters"])
        attention = gemma3_text.attention_of({**config, **dict(zip(_HEADS, heads, strict=True))}, kind, rope)
        shared = kind == FULL and flag(config, "attention_k_eq_v")
        return replace(attention, score_scale=1, value_norm=True, keys_as_values=shared)

    kinds = [*gemma3_text.kinds_of(config, period=6)[:-1], FULL]  # transformers overrules the last
    mlp = replace(gemma3_text.mlp_of(config), scales_sum=True)
    return [Block(mixer(kind, _heads(config, block, kind)), mlp) for block, kind in enumerate(kinds)]


FAMILY = Family(
    blocks,
    NAMES,
    defaults={
        **gemma3_text.DEFAULTS,
        "num_hidden_layers": 30,
        "vocab_size": 262_144,
        "sliding_window": 512,
        "per_layer_config": ...,  # absent, which is not the same as null
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "hidden_size_per_layer_input": 256,
    },
    fixed={
        **gemma3_text.GELU,
        "architectures": (None, ["Gemma4ForCausalLM"]),
        "enable_moe_block": (False, None),
        "use_bidirectional_attention": (None, "vision"),
    },
    ends=gemma3_text.ends_of,
)
