"""Gemma 3: a norm after each part too, GELU, and local and global blocks that each have their own RoPE."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config, positive, size, table, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.models.qwen import qwen3
from peerd.engine.native.parts import FULL, SLIDING, Attention, Block, Ends, GatedMlp

NAMES = {
    **qwen3.NAMES,
    "attention.output_norm": "model.layers.{}.post_attention_layernorm",
    "gated_mlp.norm": "model.layers.{}.pre_feedforward_layernorm",
    "gated_mlp.output_norm": "model.layers.{}.post_feedforward_layernorm",
}

# Gemma 4 has these too.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "layer_types": None,
    "final_logit_softcapping": None,
    "hidden_act": None,  # which transformers ignores here
}
GELU = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new")}


def kinds_of(config: Config, period: int) -> list[str]:
    """Unless `layer_types` says otherwise, the last block of each `period` is global."""
    blocks, kinds = size(config, "num_hidden_layers"), config["layer_types"]
    if kinds is None:
        return [SLIDING if (block + 1) % period else FULL for block in range(blocks)]
    if (
        not isinstance(kinds, list)
        or len(kinds) != blocks
        or any(kind not in (FULL, SLIDING) for kind in kinds)
    ):
        raise unsupported("layer_types", kinds)
    return kinds


def attention_of(config: Config, kind: str, rope: Config) -> Attention:
    if "truncate" in rope or config["original_max_position_embeddings"]:  # transformers would not see them
        raise unsupported("rope_parameters", rope)
    attention = Attention.of({**config, "rope_scaling": None, "rope_parameters": rope})
    window = size(config, "sliding_window") if kind == SLIDING else attention.window
    return replace(attention, window=window, head_norms=True, output_norm=True)


def mlp_of(config: Config) -> GatedMlp:
    return replace(GatedMlp.of(config), gelu=True, output_norm=True)


def ends_of(config: Config) -> Ends:
    capped = config["final_logit_softcapping"] is not None
    cap = positive(config, "final_logit_softcapping") if capped else 0
    return Ends(embedding_scale=size(config, "hidden_size") ** 0.5, logit_cap=cap)


def _rope(config: Config, kind: str) -> Config:
    """Older configs give each kind's theta apart, and a scaling that is only for the global blocks."""
    given = table(table(config, "rope_parameters"), kind) or {"rope_type": "default"}
    if kind == SLIDING:
        return {"rope_theta": config["rope_local_base_freq"], **given}
    return {**given, **table(config, "rope_scaling")}


def blocks(config: Config) -> list[Block]:
    kinds = kinds_of(config, size(config, "sliding_window_pattern"))
    scale, mlp = positive(config, "query_pre_attn_scalar") ** -0.5, replace(mlp_of(config), norm_offset=1)
    mixers = {
        kind: replace(attention_of(config, kind, _rope(config, kind)), score_scale=scale, norm_offset=1)
        for kind in dict.fromkeys(kinds)
    }
    return [Block(mixers[kind], mlp) for kind in kinds]


FAMILY = Family(
    blocks,
    NAMES,
    defaults={
        **DEFAULTS,
        "num_hidden_layers": 26,
        "vocab_size": 262_208,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
    },
    fixed={
        **GELU,
        "architectures": (None, ["Gemma3ForCausalLM"]),
        "attn_logit_softcapping": (None,),
        "use_bidirectional_attention": (False, None),
    },
    ends=lambda config: replace(ends_of(config), norm_offset=1),
)
