"""A span of a model's blocks, described to llama.cpp as a shorter model that computes the same."""

from typing import Any, NamedTuple

from peerd.engine.files.gguf.contents import Contents
from peerd.protocol.model import Blocks


class Renumbered(NamedTuple):
    metadata: dict[str, tuple[int, Any]]  # the architecture's keys: value type (of a list's elements), value
    blocks: list[int]  # of the model, in the order that llama.cpp sees: the span's, then any padding
    factors: dict[str, float]  # multiply these F32 tensors, by their names in the file, as they load


def uncuttable(contents: Contents) -> str | None:
    """Why this model may only run whole, as a clause."""
    name = contents.metadata["general.architecture"]
    return None if name in ("llama", "qwen3", "qwen3moe") else f"no cut of {name} has been proven"


def renumber(contents: Contents, blocks: Blocks) -> Renumbered:
    prefix = contents.metadata["general.architecture"] + "."
    keys = {k: (contents.kinds[k], v) for k, v in contents.metadata.items() if k.startswith(prefix)}
    keys.pop(prefix + "nextn_predict_layers", None)
    keys[prefix + "block_count"] = 4, blocks.count
    return Renumbered(keys, list(range(blocks.start, blocks.end)), {})
