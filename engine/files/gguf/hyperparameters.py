"""Checked reads of the keys that describe a GGUF file's architecture. The kernel declines any left unread."""

import re
from typing import Any

from peerd.engine.files.gguf.contents import Contents
from peerd.engine.files.gguf.storage import EMBEDDING, quoted
from peerd.protocol.errors import SetupError

# llama.cpp has the first two limits too.
MOST_BLOCKS, MOST_EXPERTS, MOST_HEADS, LARGEST_HEAD = 512, 1024, 1024, 4096
WIDEST, LONGEST = 1 << 20, 1 << 24
_LARGEST = 1e16  # so that the product of two numbers fits in float32

# Other names of keys: Ollama's, and one from 2023.
_SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}

_HARMLESS = re.compile(
    # The tensors say the same.
    r"vocab_size|(expert_|expert_shared_)?feed_forward_length|expert_shared_count|full_attention_interval"
    r"|attention\.(head_dim|recurrent_layers|value_length(_swa)?)"
    r"|ssm\.(conv_kernel|inner_size|state_size|group_count|time_step_rank)"
    # These are for images, sound or embeddings. Text has the same position in each section of RoPE.
    r"|(vision|audio|mm)[._].*|.*_token_(id|index)|spatial_merge_size|n_deepstack_layers|deepstack_mapping"
    r"|(rope\.)?mrope_.*|rope\.(dimension_sections|section_order)|pooling_type"
    # These tune a scaling that the file does not use, or llama.cpp ignores them in these families.
    r"|rope\.scaling\.(finetuned|original_context_length|yarn_.*)"
    r"|tensor_data_layout|attention\.layer_norm_epsilon"
)
# Beside these values, only zero leaves the answer alone.
_NEUTRAL: dict[str, Any] = {
    "attention.causal": True,
    "expert_gating_func": 1,  # softmax
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "hidden_activation": "silu",
    "norm_top_k_prob": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.factor": 1,
    "rope.scaling.mscale": 1,
}
# Outside the architecture's keys: the weights are rotated, and so must their inputs be.
_ROTATED = "prism.hadamard."


class Declined(Exception):
    """The file may be sound, but the native kernel cannot take it. See `Storage.declined`."""


class Hyperparameters:
    """Keys go without the architecture's prefix. A read raises `Declined`, or `SetupError` for damage."""

    def __init__(self, name: str, architecture: str, contents: Contents) -> None:
        self.name, self.architecture, self._tensors = name, architecture, contents.tensors
        self._values: dict[str, tuple[str, Any]] = {}  # with the key as the file has it
        self._read: set[str] = set()
        for written, value in contents.metadata.items():
            key = written.removeprefix(f"{architecture}.")
            if key in _SPELLINGS:
                self._values.setdefault(_SPELLINGS[key], (written, value))
            elif key != written or key.startswith(_ROTATED):
                self._values[key] = written, value
        # Its models with vision are one file, and those without have a key of their own.
        marks = ("vision.block_count", "mm.tokens_per_image", "rope.local.freq_base")
        self.by_ollama = any(f"{architecture}.{mark}" in contents.metadata for mark in marks)

    def value(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        if key not in self._values and default is None:
            raise self.lacks(f"key {self.architecture}.{key}")
        return self._values[key][1] if key in self._values else default

    def count(self, key: str, most: int, default: int | None = None, least: int = 1) -> int:
        """A list must give the same to all the blocks that have any."""
        value = self.value(key, default)
        if isinstance(value, list) and len(value) <= MOST_BLOCKS:
            given = [each for each in value if each != 0] or [0]
            if given.count(given[0]) < len(given):
                raise self.declined(key)
            value = given[0]
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(key, f"where peerd takes one number from {least} to {most:,}")
        return value

    def counts(self, key: str, most: int, blocks: int) -> list[int]:
        values = self.value(key)
        values = values if isinstance(values, list) else [values] * blocks
        if len(values) != blocks or any(type(each) is not int or not 1 <= each <= most for each in values):
            raise self.refusal(key, f"where peerd takes a number from 1 to {most:,} for each block")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        """As in llama.cpp, zero stands for the default if there is one."""
        value = self.value(key, default)
        if default is not None and value == 0:
            return default
        if type(value) not in (int, float) or not 1 / _LARGEST <= value <= _LARGEST:
            raise self.refusal(key, f"where peerd takes a number from {1 / _LARGEST} to {_LARGEST}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.value(key, default), bool):
            raise self.refusal(key, "where peerd takes true or false")
        return value

    def require(self, key: str, value: object) -> None:
        if self.value(key, value) != value:
            raise self.declined(key)

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def length(self, axis: int, *names: str, most: int = WIDEST) -> int:
        """Of the first of these tensors that the file has."""
        for name in filter(self.has_tensor, names):
            shape = self._tensors[name].shape
            if len(shape) < -axis or not 0 < shape[axis] <= most:
                raise SetupError(f"{self.name} is damaged: {name} has the shape {shape}. Download it again.")
            return shape[axis]
        if EMBEDDING in names:
            raise self.lacks(f"tensor {EMBEDDING}")
        raise Declined(f"it needs the tensor {names[0]}")

    def decline_unread(self) -> None:
        for key, (_, value) in self._values.items():
            zero = type(value) in (int, float) and value == 0
            if not (key in self._read or zero or _HARMLESS.fullmatch(key) or value == _NEUTRAL.get(key)):
                raise self.declined(key)

    def declined(self, key: str) -> Declined:
        written, value = self._values.get(key, (f"{self.architecture}.{key}", None))
        return Declined(f"it does not support {quoted(written)} = {quoted(value)}")

    def refusal(self, key: str, why: str) -> SetupError:
        if key not in self._values:
            return self.lacks(f"key {self.architecture}.{key}")
        written, value = self._values[key]
        return SetupError(
            f"{self.name} sets {quoted(written)} to {quoted(value)}, {why}. "
            "Use another GGUF file, or the safetensors model that this one was made from."
        )

    def lacks(self, what: str) -> SetupError:
        return SetupError(f"{self.name} lacks the {what}. Use a complete GGUF file of a language model.")
