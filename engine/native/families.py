"""The keys of `config.json` that each family reads, with the defaults that transformers gives them."""

from dataclasses import dataclass

from peerd.engine.native.config import Config, Fixed, check_keys, unsupported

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
_QWEN: Config = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}


@dataclass(frozen=True, slots=True)
class Family:
    defaults: Config
    fixed: Fixed
    biased: tuple[str, ...] = ()  # the matrices that have a bias whatever the config says
    head_norms: bool = False  # on each query and each key


_FAMILIES = {
    "llama": Family(
        defaults={
            "intermediate_size": 11_008,
            "max_position_embeddings": 2048,
            "attention_bias": False,
            "mlp_bias": False,
        },
        fixed={"architectures": (None, ["LlamaForCausalLM"], ["LLaMAForCausalLM"])},
    ),
    "mistral": Family(
        defaults={
            "intermediate_size": 14_336,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "layer_types": None,  # transformers reads a config that has them as Ministral's
        },
        fixed={"architectures": (None, ["MistralForCausalLM"])},
    ),
    "qwen2": Family(
        defaults=_QWEN,
        fixed={"architectures": (None, ["Qwen2ForCausalLM"]), "attention_bias": (None,)},
        biased=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ),
    "qwen3": Family(
        defaults={**_QWEN, "head_dim": 128, "attention_bias": False},
        fixed={"architectures": (None, ["Qwen3ForCausalLM"])},
        head_norms=True,
    ),
}


def complete(config: Config) -> tuple[Family, Config]:
    """The family, and the config with its defaults. Raises `SetupError` at any key that it does not know."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in _FAMILIES:
        raise unsupported("model_type", name)
    family = _FAMILIES[name]
    defaults = {**_COMMON, **family.defaults}
    check_keys(config, {"model_type", *defaults, *_HARMLESS}, {**_FIXED, **family.fixed})
    return family, {**defaults, **config}
