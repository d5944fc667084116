"""The text model of Gemma 4 Unified: Gemma 4 whose blocks never read the token ids."""

from dataclasses import replace

from peerd.engine.native.models.gemma import gemma4_text

_DEFAULTS = {**gemma4_text.FAMILY.defaults, "max_position_embeddings": 262_144, "sliding_window": 1024}
del _DEFAULTS["hidden_size_per_layer_input"]

FAMILY = replace(
    gemma4_text.FAMILY,
    defaults=_DEFAULTS,
    fixed={**gemma4_text.FAMILY.fixed, "architectures": (None, ["Gemma4UnifiedForCausalLM"])},
)
