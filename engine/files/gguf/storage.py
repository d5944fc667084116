"""How a GGUF file stores a model, where that differs from a transformers checkpoint. Its config says."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from peerd.protocol.errors import SetupError

KEY = "gguf_storage"
EMBEDDING, FINAL_NORM, HEAD = "token_embd.weight", "output_norm.weight", "output.weight"

_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.")
# Ollama keeps vision, sound and guessing ahead in the same file.
_NOT_TEXT = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")

# The block types that the kernel takes: how many values a block holds, and in how many bytes.
BLOCK_TYPES = {
    name: GGML_QUANT_SIZES[GGMLQuantizationType[name]]
    for name in (
        *("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"),
        *("IQ4_NL", "IQ4_XS", "MXFP4"),
    )
}


class Storage(msgspec.Struct, frozen=True):
    quantization: str  # as people know the file, such as Q4_K_M or F16
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # the type and shape of each that the text model reads
    rope_divisors: str | None = None  # the tensor that slows each of RoPE's frequencies
    paired_rows: bool = False  # in queries and keys, the two rows that RoPE turns together are neighbours
    tiled_heads: bool = False  # the delta rule's value heads take the key heads in turn, and not in runs
    added_to_norms: int = 0  # what the family adds to its norms' weights, and the file has added already
    declined: str | None = None  # why the kernel cannot take the file. Then the config has only its sizes

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Storage | None":
        """None unless the config is a GGUF file's."""
        try:
            return msgspec.convert(config[KEY], cls) if is_gguf(config) else None
        except msgspec.ValidationError:
            raise SetupError(f"config.json sets {KEY}, which is peerd's own. Remove that key.") from None


def is_gguf(config: Mapping[str, Any]) -> bool:
    return KEY in config


def is_text(tensor: str) -> bool:
    return not tensor.startswith(_NOT_TEXT)


def block_of(tensor: str) -> int | None:
    match = _BLOCK.match(tensor)
    return int(match[1]) if match else None


def quoted(text: object) -> str:
    """Something from a file, short and safe to print."""
    shown = repr(text[:8] if isinstance(text, list) else text[:100] if isinstance(text, str) else text)
    return shown if len(shown) < 100 else f"{shown[:100]}..."
