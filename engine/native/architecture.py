"""Reads `config.json`, and declines whatever the kernel might compute differently from transformers."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from peerd.engine.backend import Floats
from peerd.engine.native import extension
from peerd.protocol.errors import SetupError

_LARGEST_SIZE = 1 << 24

# Keys that `Architecture` reads.
_READ = {
    *("model_type", "num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
}

# Keys that leave a forward pass in float32 as it is, whatever their value.
_HARMLESS = {
    *("_name_or_path", "_commit_hash", "_attn_implementation_autoset", "_from_model_config"),
    *("transformers_version", "transformers.js_config", "unsloth_version", "unsloth_fixed"),
    *("dtype", "torch_dtype", "is_llama_config", "max_position_embeddings", "max_sequence_length"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "tokenizer_class"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "gradient_checkpointing"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("id2label", "label2id", "problem_type"),
}

# Keys of which the kernel implements only these values.
_FIXED: dict[str, tuple[Any, ...]] = {
    "architectures": (None, ["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "is_encoder_decoder": (False,),
}
_FIXED_IN_ROPE: dict[str, tuple[Any, ...]] = {
    "rope_type": ("default",),
    "type": ("default",),
    "partial_rotary_factor": (1, None),
}


@dataclass(frozen=True, slots=True)
class Architecture:
    blocks: int
    vocabulary: int
    width: int
    inner: int
    heads: int
    cache_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    tied: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Architecture":
        """Raises `SetupError` with the reason if the kernel cannot run the model."""
        if config.get("model_type") != "llama":
            raise _unsupported("model_type", config.get("model_type"))
        _check_keys(config, _READ | _HARMLESS, _FIXED)
        width, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
        cache_heads = _size(config, "num_key_value_heads", default=heads)
        head_size = _size(config, "head_dim", default=width // heads)
        tied = config.get("tie_word_embeddings", False)
        if heads % cache_heads:
            raise _unsupported("num_key_value_heads", cache_heads)
        if head_size % 2:
            raise _unsupported("head_dim", head_size)
        if not isinstance(tied, bool):
            raise _unsupported("tie_word_embeddings", tied)
        return cls(
            blocks=_size(config, "num_hidden_layers"),
            vocabulary=_size(config, "vocab_size"),
            width=width,
            inner=_size(config, "intermediate_size"),
            heads=heads,
            cache_heads=cache_heads,
            head_size=head_size,
            epsilon=_positive("rms_norm_eps", config.get("rms_norm_eps", 1e-6)),
            rope_theta=_rope_theta(config),
            tied=tied,
        )

    def block_matrices(self) -> dict[str, tuple[int, int]]:
        """The name and shape of each matrix in a block, in the order that the kernel takes them."""
        queries, keys = self.heads * self.head_size, self.cache_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.inner, self.width),
            "mlp.up_proj": (self.inner, self.width),
            "mlp.down_proj": (self.width, self.inner),
        }

    def frequencies(self) -> Floats:
        """RoPE's, rounded as in transformers. Powers are taken in float64, as float32's vary by machine."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / np.float32(self.head_size)
        return np.reciprocal(np.array([self.rope_theta**power for power in exponents.tolist()], np.float32))


def declines(config: Mapping[str, Any]) -> str | None:
    """Why the kernel cannot run this model here, or None if it can."""
    try:
        Architecture.of(config)
    except SetupError as error:
        return str(error)
    return extension.unavailable


def _unsupported(key: str, value: Any) -> SetupError:
    shown = json.dumps(value, default=str)
    return SetupError(f"the native kernel does not support {key} = {shown} in config.json")


def _check_keys(config: Mapping[str, Any], free: set[str], fixed: Mapping[str, tuple[Any, ...]]) -> None:
    for key, value in config.items():
        if key not in free and value not in fixed.get(key, ()):
            raise _unsupported(key, value)


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value <= _LARGEST_SIZE:
        raise _unsupported(key, value)
    return value


def _positive(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise _unsupported(key, value)
    return float(value)


def _rope_theta(config: Mapping[str, Any]) -> float:
    """transformers 5 writes `rope_parameters`. Earlier releases wrote `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, Mapping):
        raise _unsupported(key, rope)
    try:
        _check_keys(rope, {"rope_theta"}, _FIXED_IN_ROPE)
    except SetupError:
        raise _unsupported(key, rope) from None
    return _positive("rope_theta", rope.get("rope_theta", config.get("rope_theta", 10_000)))
