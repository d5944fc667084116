"""Reads `config.json`, and declines whatever the kernel might compute differently from transformers."""

from dataclasses import dataclass

from peerd.engine.native import extension, families
from peerd.engine.native.config import LARGEST_SIZE, Config, flag, positive, size, unsupported
from peerd.engine.native.rope import Rope
from peerd.protocol.errors import SetupError

# In the order that the kernel takes them.
NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
_BIAS_SWITCHES = {
    "attention_bias": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
    "mlp_bias": ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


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
    rope: Rope
    tied: bool
    biased: tuple[str, ...]  # the matrices of a block that have a bias
    head_norms: bool
    windows: tuple[int, ...]  # how many positions a query sees in each block, its own included

    @classmethod
    def of(cls, config: Config) -> "Architecture":
        """Raises `SetupError` with the reason if the kernel cannot run the model."""
        family, config = families.complete(config)
        blocks = size(config, "num_hidden_layers")
        width, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
        cache_heads = size(config, "num_key_value_heads", default=heads)
        head_size = size(config, "head_dim", default=width // heads)
        if heads % cache_heads:
            raise unsupported("num_key_value_heads", cache_heads)
        if head_size % 2:
            raise unsupported("head_dim", head_size)
        switched = [
            name for key, names in _BIAS_SWITCHES.items() if flag(config, key, False) for name in names
        ]
        return cls(
            blocks=blocks,
            vocabulary=size(config, "vocab_size"),
            width=width,
            inner=size(config, "intermediate_size"),
            heads=heads,
            cache_heads=cache_heads,
            head_size=head_size,
            epsilon=positive(config, "rms_norm_eps"),
            rope=Rope.of(config, head_size),
            tied=flag(config, "tie_word_embeddings"),
            biased=(*family.biased, *switched),
            head_norms=family.head_norms,
            windows=_windows(config, blocks),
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

    def block_tensors(self) -> dict[str, tuple[int, ...]]:
        """Every norm, matrix and bias of a block, as the checkpoint names it within the block."""
        norms = dict.fromkeys(NORMS[:2], self.width)
        if self.head_norms:
            norms |= dict.fromkeys(NORMS[2:], self.head_size)
        matrices = self.block_matrices()
        return {
            **{f"{name}.weight": (length,) for name, length in norms.items()},
            **{f"{name}.weight": shape for name, shape in matrices.items()},
            **{f"{name}.bias": matrices[name][:1] for name in self.biased},
        }


def declines(config: Config) -> str | None:
    """Why the kernel cannot run this model here, or None if it can."""
    try:
        Architecture.of(config)
    except SetupError as error:
        return str(error)
    return extension.unavailable


def _windows(config: Config, blocks: int) -> tuple[int, ...]:
    """Qwen's window has a switch, and spares the first `max_window_layers`. Mistral's has neither."""
    slides = config.get("sliding_window") is not None
    if "use_sliding_window" in config:
        slides &= flag(config, "use_sliding_window", False)
    kinds = config.get("layer_types")
    if kinds is None:
        spared = size(config, "max_window_layers", least=0) if slides and "max_window_layers" in config else 0
        kinds = [_SLIDING if slides and block >= spared else _FULL for block in range(blocks)]
    known = (_FULL, _SLIDING) if slides else (_FULL,)
    if not isinstance(kinds, list) or len(kinds) != blocks or any(kind not in known for kind in kinds):
        raise unsupported("layer_types", kinds)
    return tuple(size(config, "sliding_window") if kind == _SLIDING else LARGEST_SIZE for kind in kinds)
