"""From a GGUF model's headers to the config that transformers would give its text model."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType
from msgspec.structs import replace

from peerd.engine.files.gguf.architectures import (
    ARCHITECTURES,
    ROPE_FREQUENCIES,
    SHORT_FACTORS,
    original_context,
    outline,
)
from peerd.engine.files.gguf.contents import Contents, Tensor
from peerd.engine.files.gguf.hyperparameters import LARGEST_HEAD, MOST_BLOCKS, Declined, Hyperparameters
from peerd.engine.files.gguf.storage import (
    BLOCK_TYPES,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    KEY,
    Storage,
    block_of,
    is_text,
    quoted,
)
from peerd.engine.files.weights import DTYPE_NAMES
from peerd.protocol.errors import SetupError

_LONG_FACTORS = "rope_factors_long.weight"  # for positions past the context, so the kernel never reads it
_OTHER_MODELS = {
    "an encoder": r".*bert.*|t5encoder|.*-embed(ding\d*)?|clef|vllm-decision\d*",
    "an encoder-decoder model": "t5",
    "a diffusion model": "dream|llada.*|rnd1",
    "a model of speech": r".*tts|wavtokenizer-dec|moshi|zonos\d*|kokoro|tiny-voca",
    "a draft model, which only guesses ahead for another": r"eagle\d*|dflash|.*-assistant",
}


def config_of(name: str, contents: Contents) -> dict[str, Any]:
    """Raises `SetupError` for a file that is damaged, or is not a causal language model.

    It can be saved as JSON, and holds the file's `Storage`. The engine checks the blocks' tensors against it.
    """
    file = Hyperparameters(name, _architecture(name, contents), contents)
    try:
        sizes = outline(file)
        context = sizes["max_position_embeddings"]
        if file.has_tensor(SHORT_FACTORS):  # Past this, RoPE's factors depend on the size of the cache.
            sizes["max_position_embeddings"] = min(context, original_context(file, context))
    except Declined as reason:
        raise SetupError(f"peerd cannot tell the size of {name}: {reason}. Use another GGUF file.") from None
    guessing = range(sizes["num_hidden_layers"], file.count("block_count", MOST_BLOCKS))
    tensors = {
        tensor: entry
        for tensor, entry in contents.tensors.items()
        if is_text(tensor) and ((block := block_of(tensor)) is None or block not in guessing)
    }
    storage = Storage(
        _quantization(contents.metadata.get("general.file_type"), tensors),
        {tensor: (entry.type, entry.shape) for tensor, entry in tensors.items()},
    )
    try:
        config, storage = _for_kernel(file, tensors, storage)
    except Declined as reason:
        config, storage = sizes, replace(storage, declined=str(reason))
    return config | {KEY: msgspec.to_builtins(storage)}


def _architecture(name: str, contents: Contents) -> str:
    architecture = contents.metadata.get("general.architecture")
    if not isinstance(architecture, str) or not re.fullmatch(r"[!-~]{1,64}", architecture):
        raise SetupError(f"{name} is damaged: its architecture is {quoted(architecture)}. Download it again.")
    kind = next((kind for kind, names in _OTHER_MODELS.items() if re.fullmatch(names, architecture)), None)
    if kind is None and contents.metadata.get(key := f"{architecture}.attention.causal") is False:
        kind = f"a model that reads both ways ({key} is false)"
    if kind:
        raise SetupError(
            f"{name} has the architecture {quoted(architecture)}, and is {kind}. "
            "Use a causal language model, which writes text token by token."
        )
    return architecture


def _for_kernel(
    file: Hyperparameters, tensors: Mapping[str, Tensor], storage: Storage
) -> tuple[dict[str, Any], Storage]:
    if (conversion := ARCHITECTURES.get(file.architecture)) is None:
        raise Declined(f"it lacks the architecture {quoted(file.architecture)}")
    config = conversion.config(file)
    tiled_heads = conversion.tiled_heads and file.flag("ssm.v_head_reordered", True)
    file.decline_unread()

    divisors = next(filter(file.has_tensor, (SHORT_FACTORS, ROPE_FREQUENCIES)), None)
    if divisors and not 0 < tensors[divisors].size <= 4 * LARGEST_HEAD:
        raise SetupError(f"{file.name} is damaged: {divisors} fits no head. Download it again.")
    read = {tensor: stored for tensor, stored in storage.tensors.items() if tensor != _LONG_FACTORS}
    for tensor in read:
        block = block_of(tensor)
        if tensor not in (EMBEDDING, FINAL_NORM, HEAD, divisors) and (
            block is None or block >= config["num_hidden_layers"]
        ):
            raise Declined(f"it would not use the tensor {quoted(tensor)}")
        _check_type(file.name, tensor, tensors[tensor])
    return config, Storage(
        storage.quantization, read, divisors, conversion.paired_rows, tiled_heads, conversion.added_to_norms
    )


def _check_type(name: str, tensor: str, entry: Tensor) -> None:
    if entry.type not in DTYPE_NAMES and entry.type not in BLOCK_TYPES:
        raise Declined(f"it lacks the type {entry.type}")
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
    blocks = [kind for kind, _ in sizes.most_common() if GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0] > 1]
    if named.startswith(tuple(blocks)):
        return named
    return blocks[0] if blocks else sizes.most_common(1)[0][0]
