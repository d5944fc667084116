"""What a file in `models/` says of its family, and the keys of `config.json` that all families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from peerd.engine.native.config_keys import Config, Fixed, check_keys
from peerd.engine.native.parts import Block, Ends

# Keys that leave a forward pass in float32 as it is, whatever their value.
_HARMLESS = {
    *("_name_or_path", "_commit_hash", "_attn_implementation_autoset", "_from_model_config"),
    *("transformers_version", "transformers.js_config", "unsloth_version", "unsloth_fixed"),
    *("dtype", "torch_dtype", "is_llama_config", "max_sequence_length"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "tokenizer_class"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("id2label", "label2id", "problem_type"),
}

_OFF = (False, None)
# These apply to a family that does not read the key.
_FIXED: Fixed = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": _OFF,
    "mlp_bias": _OFF,
    "rope_interleaved": _OFF,
    "use_mrope": _OFF,
    "partial_rotary_factor": (1, None),
    "sliding_window": (None,),
    "quantization_config": (None,),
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
}


@dataclass(frozen=True, slots=True)
class Family:
    blocks: Callable[[Config], list[Block]]  # from a config that is complete
    # The checkpoint's name for each end, and for each norm and layer of each kind of part. {} is the block.
    names: Mapping[str, str]
    defaults: Config  # the other keys that it reads, with the defaults that transformers gives them
    fixed: Fixed
    ends: Callable[[Config], Ends] = lambda _: Ends()

    def complete(self, config: Config) -> Config:
        """Adds the defaults. Raises `SetupError` at any key or value that it does not know to be safe."""
        defaults = {**_COMMON, **self.defaults}
        check_keys(config, {"model_type", *defaults, *_HARMLESS}, {**_FIXED, **self.fixed})
        return {**defaults, **config}
