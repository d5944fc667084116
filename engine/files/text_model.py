"""The text model inside a multimodal checkpoint, which every engine sees as if it were published alone."""

import re
from collections.abc import Mapping
from typing import Any

# Each holds a model that stands alone while it reads only text. This is its type, unless its config has one.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
}
# These differ from another family only in their defaults, and in the positions that they give to images.
_SAME_AS = {"qwen3_vl_text": ("qwen3", {"rope_theta": 500_000.0, "max_position_embeddings": 128_000})}
_OF_THE_WHOLE = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")

_TEXT_PREFIX = re.compile(r"^(model\.)?language_model\.")
_OTHER_SENSES = re.compile("vision|visual|audio|multi_modal")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Any other config stays as it is."""
    whole, nested = str(config.get("model_type")), config.get("text_config")
    if whole not in _TEXT_TYPES or not isinstance(nested, Mapping):
        return config
    kind = str(nested.get("model_type") or _TEXT_TYPES[whole])
    kind, defaults = _SAME_AS.get(kind, (kind, {}))
    text = {**defaults, **nested, "model_type": kind, "architectures": None}
    # Either config may tie the head, and a tied head that is stored all the same is still used.
    return text | {
        key: config[key] for key in _OF_THE_WHOLE if config.get(key) is not None and not text.get(key)
    }


def text_name(tensor: str) -> str:
    """What the text model alone would call a checkpoint's tensor."""
    return _TEXT_PREFIX.sub(r"\1", tensor)


def is_text(tensor: str) -> bool:
    return not _OTHER_SENSES.search(tensor)
