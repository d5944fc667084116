"""What a file in `models/` says of its family, and the keys of `config.json` that all families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from peerd.engine.native.config_keys import Config, Fixed, unsupported
from peerd.engine.native.parts import Block, Ends

# transformers reads these in any family. They apply to one that does not read the key itself.
_FIXED: Fixed = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1, None),
    "sliding_window": (None,),
    "attention_chunk_size": (None,),
    "num_kv_shared_layers": (0, None),
    "kv_sharing_modes": (None,),
    "per_layer_config": (None, {}),
    "quantization_config": (None,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
}

_COMMON: Config = {
    "num_hidden_layers": 32,
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 10_000,
    "rope_scaling": None,
    "rope_parameters": None,
    "original_max_position_embeddings": None,
}


@dataclass(frozen=True, slots=True)
class Family:
    blocks: Callable[[Config], list[Block]]  # from a config that is complete
    # The checkpoint's name for each end, and for each norm and layer of each kind of part. {} is the block.
    names: Mapping[str, str]
    defaults: Config  # the other keys that it reads, with the defaults that transformers gives them
    fixed: Fixed  # keys that transformers reads, but that it takes only at these values
    ends: Callable[[Config], Ends] = lambda _: Ends()

    @property
    def known_keys(self) -> set[str]:
        """transformers ignores all others, as tests/engine/native/families/test_rows.py checks."""
        return {"model_type", "layer_types", *_COMMON, *_FIXED, *self.defaults, *self.fixed}

    def complete(self, config: Config) -> Config:
        """Adds the defaults, and drops the keys that change nothing. Raises `SetupError` if it declines."""
        defaults, known = {**_COMMON, **self.defaults}, self.known_keys
        for key, allowed in {**_FIXED, **self.fixed}.items():
            if key in config and key not in defaults and config[key] not in allowed:
                raise unsupported(key, config[key])
        if "layer_types" not in defaults and config.get("layer_types") and config.get("sliding_window"):
            raise unsupported("layer_types", config["layer_types"])  # its cache and its masks would disagree
        return defaults | {key: value for key, value in config.items() if key in known}
