"""From a GGUF model's headers to the config that transformers would give its text model."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from gguf import LlamaFileType

from peerd.engine.files.gguf.architectures import ARCHITECTURES, ROPE_FREQUENCIES, SHORT_FACTORS
from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.files.gguf.hyperparameters import LARGEST_HEAD, MOST_BLOCKS, Hyperparameters
from peerd.engine.files.gguf.storage import (
    BLOCK_TYPES,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    KEY,
    Storage,
    block_of,
    quoted,
)
from peerd.engine.files.weights import DTYPE_NAMES
from peerd.protocol.errors import SetupError

# Ollama keeps vision, sound and guessing ahead in the same file. The last is for positions past the context.
_UNREAD = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.|rope_factors_long\.weight$")
_ORIGINAL_MODEL = "the safetensors model that this file was made from"


def config_of(name: str, contents: Contents) -> dict[str, Any]:
    """Raises `SetupError` for an architecture, key or type that peerd does not run.

    It can be saved as JSON, and holds the file's `Storage`. The engine checks the blocks' tensors against it.
    """
    architecture = contents.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise SetupError(
            f"{name} has the architecture {quoted(architecture)}, and of GGUF files peerd runs only "
            f"{', '.join(sorted(ARCHITECTURES))}. Use {_ORIGINAL_MODEL}."
        )
    conversion, file = ARCHITECTURES[architecture], Hyperparameters(name, architecture, contents)
    config = conversion.config(file)
    tiled_heads = conversion.tiled_heads and file.flag("ssm.v_head_reordered", True)
    file.refuse_unread()

    divisors = next(filter(file.has_tensor, (SHORT_FACTORS, ROPE_FREQUENCIES)), None)
    if divisors and not 0 < contents.tensors[divisors].size <= 4 * LARGEST_HEAD:
        raise SetupError(f"{name} is damaged: {divisors} fits no head. Download it again.")
    guessing = range(config["num_hidden_layers"], file.count("block_count", MOST_BLOCKS))
    tensors = {}
    for tensor, entry in contents.tensors.items():
        block = block_of(tensor)
        if _UNREAD.match(tensor) or (block is not None and block in guessing):
            continue
        if tensor not in (EMBEDDING, FINAL_NORM, HEAD, divisors) and (
            block is None or block >= guessing.stop
        ):
            raise SetupError(
                f"{name} holds the tensor {quoted(tensor)}, which peerd would not use. Use {_ORIGINAL_MODEL}."
            )
        _check_type(name, tensor, entry)
        tensors[tensor] = entry
    storage = Storage(
        _quantization(contents.metadata.get("general.file_type"), tensors),
        {tensor: (entry.type, entry.shape) for tensor, entry in tensors.items()},
        divisors,
        conversion.paired_rows,
        tiled_heads,
        conversion.added_to_norms,
    )
    return config | {KEY: msgspec.to_builtins(storage)}


def _check_type(name: str, tensor: str, entry: Tensor) -> None:
    if entry.type not in DTYPE_NAMES and entry.type not in BLOCK_TYPES:
        raise SetupError(
            f"{name} stores {quoted(tensor)} as {entry.type}, and peerd runs only "
            f"{', '.join([*DTYPE_NAMES, *BLOCK_TYPES])}. Use another quantisation, such as Q4_K_M."
        )
    if not entry.shape or (entry.type in BLOCK_TYPES and entry.shape[-1] % BLOCK_TYPES[entry.type][0]):
        raise SetupError(
            f"{name} is damaged: {quoted(tensor)} cannot have the shape {entry.shape} in {entry.type}. "
            "Download it again."
        )


def _quantization(file_type: object, tensors: Mapping[str, Tensor]) -> str:
    """The file's name for its mix, if it holds that block type. Else the type that it has most of."""
    sizes: Counter[str] = Counter()
    for entry in tensors.values():
        sizes[entry.type] += entry.size
    named = next((each.name.removeprefix("MOSTLY_") for each in LlamaFileType if each == file_type), "")
    blocks = [kind for kind, _ in sizes.most_common() if kind in BLOCK_TYPES]
    if named.startswith(tuple(blocks)):
        return named
    return blocks[0] if blocks else sizes.most_common(1)[0][0]
