"""The parts that blocks are made of. Their fields are the settings that the kinds in `src/parts/` read."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from peerd.engine.backend import Floats
from peerd.engine.native.config_keys import LARGEST_SIZE, Config, flag, positive, size, unsupported
from peerd.engine.native.rope import Rope

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, eq=False)
class Part:
    kind: ClassVar[str]
    epsilon: float  # of its norms
    _: KW_ONLY
    norm_offset: float = 0  # added to its norms' weights
    # How its output joins the hidden states. See `src/ops/join.h`.
    output_norm: bool = False
    output_scale: float = 1
    scales_sum: bool = False  # by its tensor `sum_scale`


@dataclass(frozen=True, slots=True)
class Ends:
    embedding_scale: float = 1
    norm_offset: float = 0  # added to the final norm's weights
    logit_divisor: float = 1
    logit_cap: float = 0  # unless it is zero, logits become cap * tanh(logit / cap)


class Block(NamedTuple):
    mixer: Part
    feed_forward: Part


@dataclass(frozen=True, eq=False)
class Attention(Part):
    kind = "attention"
    heads: int
    cache_heads: int
    head_size: int
    score_scale: float
    frequencies: Floats  # RoPE turns two of a head's first dimensions for each
    rotation_scale: float
    input_bias: bool  # of the query, key and value
    output_bias: bool
    head_norms: bool = False  # on each query and each key
    window: int = LARGEST_SIZE  # how many positions a query sees, its own included
    sinks: bool = False  # each head's softmax also counts its score in the tensor `sink_scores`
    gated: bool = False  # `query` gives each head its query, then a sigmoid gate for its output
    fused: bool = False  # `query` gives all queries, then all keys, then all values
    keys_as_values: bool = False  # `key` gives the values too
    value_norm: bool = False  # on each value, without weights
    query_scales: tuple[float, ...] = (1,)  # one for each `scale_period` positions, and the last for the rest
    scale_period: int = LARGEST_SIZE

    @classmethod
    def of(cls, config: Config, *, partial_rope: bool = False) -> Self:
        """With `partial_rope`, for a family that reads `partial_rotary_factor`."""
        heads = size(config, "num_attention_heads")
        cache_heads = size(config, "num_key_value_heads", default=heads)
        head_size = size(config, "head_dim", default=size(config, "hidden_size") // heads)
        if heads % cache_heads:
            raise unsupported("num_key_value_heads", cache_heads)
        if head_size % 2 or heads * head_size > LARGEST_SIZE:
            raise unsupported("head_dim", head_size)
        rope, bias = Rope.of(config, head_size, partial=partial_rope), flag(config, "attention_bias", False)
        epsilon = positive(config, "rms_norm_eps")
        scale = float(1 / np.sqrt(np.float32(head_size)))
        return cls(epsilon, heads, cache_heads, head_size, scale, rope.frequencies, rope.scale, bias, bias)

    def in_each_block(self, config: Config, *, slides: bool = False, spared: int = 0) -> list[Self]:
        """If it `slides`: with a window where `layer_types` says, or else after the first `spared` blocks."""
        blocks, kinds = size(config, "num_hidden_layers"), config.get("layer_types")
        if kinds is None:
            kinds = [SLIDING if slides and block >= spared else FULL for block in range(blocks)]
        known = (FULL, SLIDING) if slides else (FULL,)
        if not isinstance(kinds, list) or len(kinds) != blocks or any(kind not in known for kind in kinds):
            raise unsupported("layer_types", kinds)
        windowed = replace(self, window=size(config, "sliding_window")) if SLIDING in kinds else self
        return [windowed if kind == SLIDING else self for kind in kinds]


@dataclass(frozen=True, eq=False)
class DeltaRule(Part):
    kind = "delta_rule"
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # how many positions its convolution reads
    tiled: bool = False  # value heads take the key heads in turn, and not in runs
    negated_rates: bool = False  # it takes `negated_decay_rate`, and not `log_decay_rate`

    @classmethod
    def of(cls, config: Config) -> Self:
        key_heads, value_heads = size(config, "linear_num_key_heads"), size(config, "linear_num_value_heads")
        key_size, value_size = size(config, "linear_key_head_dim"), size(config, "linear_value_head_dim")
        if (taps := size(config, "linear_conv_kernel_dim")) > 8:
            raise unsupported("linear_conv_kernel_dim", taps)
        if (
            value_heads % key_heads
            or (2 * key_heads * key_size + value_heads * value_size) * taps > LARGEST_SIZE
        ):
            raise unsupported("linear_num_value_heads", value_heads)
        return cls(positive(config, "rms_norm_eps"), key_heads, value_heads, key_size, value_size, taps)


@dataclass(frozen=True, eq=False)
class GatedMlp(Part):
    kind = "gated_mlp"
    inner: int
    bias: bool
    gelu: bool = False  # in its tanh form, and not SiLU
    fused: bool = False  # `gate` has the rows of `up` too, after its own

    @classmethod
    def of(cls, config: Config) -> Self:
        inner, bias = size(config, "intermediate_size"), flag(config, "mlp_bias", False)
        return cls(positive(config, "rms_norm_eps"), inner, bias)


@dataclass(frozen=True, eq=False)
class Experts(Part):
    """A family names `router`, and each expert's `gate`, `up` and `down` with `{expert}` for its number.

    For checkpoints that stack the experts, it names the two tensors `stacked_gate_up` and `stacked_down`.
    A shared expert has `shared_router`, `shared_gate`, `shared_up` and `shared_down`.
    """

    kind = "experts"
    experts: int
    chosen: int  # for each token
    inner: int
    normalized: bool = True  # the weights of a token's chosen experts add up to one
    shared_inner: int = 0  # of one more expert that all tokens use, weighed by a sigmoid
    bias: bool = False
    # With a limit, the activation is `Clamping` of src/simd/variant.h, and not SiLU.
    limit: float = 0
    sharpness: float = 1
    interleaved: bool = False  # when stacked, gate and up alternate, and matrices of floats are transposed
    mxfp4: bool = False  # the checkpoint holds the experts so, and they stay so

    @classmethod
    def of(cls, config: Config, inner: str = "intermediate_size") -> Self:
        """`inner` is the key of an expert's size. transformers takes either key for their number."""
        key = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
        experts, chosen = size(config, key), size(config, "num_experts_per_tok")
        if chosen > experts or chosen * size(config, inner) > LARGEST_SIZE:
            raise unsupported("num_experts_per_tok", chosen)
        return cls(positive(config, "rms_norm_eps"), experts, chosen, size(config, inner))
