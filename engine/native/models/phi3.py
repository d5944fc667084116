"""Phi-3 and Phi-4: Mistral with fused layers, and perhaps with RoPE on only a part of each head."""

from dataclasses import replace

from peerd.engine.native.config_keys import Config, size, table, unsupported
from peerd.engine.native.family import Family
from peerd.engine.native.models import llama
from peerd.engine.native.parts import Attention, Block, GatedMlp

NAMES = {
    **llama.NAMES,
    "attention.query": "model.layers.{}.self_attn.qkv_proj",
    "gated_mlp.gate": "model.layers.{}.mlp.gate_up_proj",
}

_PANEL_ROWS = 64  # the kernel cuts a fused layer only between panels


def _with_longrope(config: Config) -> Config:
    """Its only scaling, which older configs call by other names."""
    key = "rope_scaling" if config["rope_scaling"] else "rope_parameters"
    rope = table(config, key)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return config
    if kind not in ("longrope", "su", "yarn") or "long_factor" not in rope:
        raise unsupported(key, rope)
    # Without this key transformers assumes a length at which peerd would not end the context.
    size(config, "original_max_position_embeddings")
    return {**config, key: {**rope, "rope_type": "longrope"}}


def blocks(config: Config) -> list[Block]:
    attention = replace(Attention.of(_with_longrope(config), partial_rope=True), fused=True)
    mlp, slides = replace(GatedMlp.of(config), fused=True), config["sliding_window"] is not None
    if mlp.inner % _PANEL_ROWS:
        raise unsupported("intermediate_size", mlp.inner)
    return [Block(mixer, mlp) for mixer in attention.in_each_block(config, slides=slides)]


FAMILY = Family(
    blocks,
    NAMES,
    defaults={
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": None,
        "sliding_window": None,
    },
    fixed={"architectures": (None, ["Phi3ForCausalLM"])},
)
