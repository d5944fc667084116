"""The architectures that may be cut, and what llama.cpp infers in each from a block's number or their count.

A row comes from reading that architecture's source at the pinned version, for all that depends on `il`, on
`n_layer`, on the size that it guesses from `n_layer`, or on block 0. A test then shows its cuts equal to the
whole. When the pin moves, read them again.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from peerd.engine.files.gguf.contents import Contents
from peerd.engine.files.gguf.storage import EMBEDDING

UINT32, BOOL = 4, 7  # among GGUF's value types
NEXTN, DENSE = "nextn_predict_layers", "leading_dense_block_count"
CACHE_HEADS, MLP_WIDTH = "attention.head_count_kv", "feed_forward_length"
_WINDOW, _SLIDING = "attention.sliding_window", "attention.sliding_window_pattern"
_RECURRENT, _QUERY_RANK = "attention.recurrent_layers", "attention.q_lora_rank"


class Model:
    """A file's keys, without the architecture's prefix."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.architecture = contents, contents.metadata["general.architecture"]
        prefix = f"{self.architecture}."
        self.keys = {
            key.removeprefix(prefix): value
            for key, value in contents.metadata.items()
            if key.startswith(prefix)
        }
        self.depth: int = self.keys["block_count"] - self.keys.get(NEXTN, 0)

    def each(self, key: str, default: Any = 0) -> list[Any]:
        """A value for each block. As in llama.cpp, a short list ends in zeros."""
        value = self.keys.get(key, default)
        return (value + [0] * self.depth)[: self.depth] if isinstance(value, list) else [value] * self.depth

    def periodic(self, period: int) -> list[bool]:
        """True but for the last block of each period."""
        return [not period or (block + 1) % period != 0 for block in range(self.depth)]


class Cuts(NamedTuple):
    """How one model is cut."""

    refusal: str | None = None
    stated: Mapping[str, tuple[int, Any]] = {}  # keys that say what llama.cpp infers of the whole model
    needed: tuple[list[bool], ...] = ()  # kinds of block without one of which llama.cpp aborts
    shunned: tuple[int, ...] = ()  # counts of blocks that llama.cpp would take for another model, or refuse
    factors: Mapping[str, float] = {}  # by a tensor's name within its block
    varying: tuple[str, ...] = ()  # keys that llama.cpp reads for each block, and not just for block 0
    output: str = "l_out"  # llama.cpp's name for a block's result


def _plain(model: Model) -> Cuts:
    return Cuts()


def _both(kind: list[bool]) -> tuple[list[bool], ...]:
    return kind, [not each for each in kind]


def _windowed(period: int, *, optional: bool = False) -> Callable[[Model], Cuts]:
    """If `optional`, a file without a window has no sliding blocks."""

    def cuts(model: Model) -> Cuts:
        if optional and not model.keys.get(_WINDOW):
            return Cuts()
        pattern = model.keys.get(_SLIDING, period)
        listed = isinstance(pattern, list)
        slides = list(map(bool, model.each(_SLIDING))) if listed else model.periodic(pattern)
        return Cuts(stated={_SLIDING: (BOOL, slides)}, needed=(slides,))

    return cuts


def _query_factor(model: Model) -> float:
    """Gemma's 27B sizes, known to llama.cpp by their depth, scale queries by a head's share of the width."""
    share = model.keys["embedding_length"] // model.each("attention.head_count")[0]
    return math.sqrt(model.keys.get("attention.key_length", share) / share)


def _gemma2(model: Model) -> Cuts:
    if model.depth == 46 and _query_factor(model) != 1:
        return Cuts("llama.cpp scales its attention rightly only when it sees all 46 blocks")
    return _windowed(2)(model)._replace(shunned=(46,))


def _gemma3(model: Model) -> Cuts:
    factors = {"attn_q_norm.weight": _query_factor(model)} if model.depth == 62 else {}
    return _windowed(6, optional=True)(model)._replace(shunned=(62,), factors=factors)


def _gemma4(model: Model) -> Cuts:
    if model.keys.get("attention.shared_kv_layers"):
        return Cuts("its later blocks read the caches of earlier ones")
    if model.keys.get("embedding_length_per_layer_input"):
        return Cuts("each of its blocks has an embedding of its own")
    slides = list(map(bool, model.each(_SLIDING)))
    return Cuts(stated={_SLIDING: (BOOL, slides)}, needed=_both(slides), shunned=(1,), varying=(CACHE_HEADS,))


def _gated_delta(model: Model) -> Cuts:
    if _RECURRENT in model.keys:
        recurrent = list(map(bool, model.each(_RECURRENT)))
    else:
        recurrent = model.periodic(model.keys.get("full_attention_interval", 4))
    return Cuts(stated={_RECURRENT: (BOOL, recurrent)}, needed=_both(recurrent))


def _hybrid(model: Model) -> Cuts:
    """Its recurrent blocks are those without cache heads."""
    return Cuts(needed=_both([not heads for heads in model.each(CACHE_HEADS, 1)]), varying=(CACHE_HEADS,))


def _lfm2(model: Model) -> Cuts:
    return _unless(model, _WINDOW, "decision.block_count") or _hybrid(model)


def _nemotron_h(model: Model) -> Cuts:
    """A block is recurrent, or attends, or is an MLP."""
    sizes = list(zip(model.each(CACHE_HEADS, 1), model.each(MLP_WIDTH), strict=True))
    recurrent = [not heads and not width for heads, width in sizes]
    attends = [bool(heads) and not width for heads, width in sizes]
    return Cuts(needed=(recurrent, attends), varying=(CACHE_HEADS, MLP_WIDTH), output="nemotron_h_block_out")


def _deepseek2(model: Model) -> Cuts:
    """Lite models, whose queries have no low rank, and GLM's gating are known by depth and vocabulary."""
    vocabulary = model.keys.get("vocab_size") or model.contents.tensors[EMBEDDING].shape[0]
    lite = (26, 27, 48) if vocabulary == 128_256 else (26, 27)
    rank = 0 if model.depth in lite else model.keys.get(_QUERY_RANK, 0)
    softmax, sigmoid = 1, 2
    guess = sigmoid if model.depth in (47, 48) and vocabulary == 154_880 else softmax
    gating = model.keys.get("expert_gating_func") or guess
    stated = {_QUERY_RANK: (UINT32, rank), "expert_gating_func": (UINT32, gating)}
    return Cuts(stated=stated, shunned=lite if rank else ())


def _glm_dsa(model: Model) -> Cuts:
    """Unless the file lists them, llama.cpp knows the models that share indexers by their context."""
    if all(model.each("attention.indexer.types", model.keys["context_length"] < 1 << 20)):
        return Cuts()
    return Cuts("some of its blocks attend to the tokens that an earlier block chose")


def _ernie_experts(model: Model) -> Cuts:
    if model.keys.get("interleave_moe_layer_step") == 1:
        return Cuts()
    return Cuts("llama.cpp finds its blocks with experts by counting from the first")


def _command_r(model: Model) -> Cuts:
    if model.depth >= 64:
        return Cuts("llama.cpp normalises its queries and keys only when it sees 64 blocks or more")
    return Cuts()


def _exaone4(model: Model) -> Cuts:
    if model.depth == 64:
        return Cuts("llama.cpp gives it a sliding window only when it sees all 64 blocks")
    return Cuts(shunned=(64,))


def _granite(model: Model) -> Cuts:
    return _unless(model, "deepstack_mapping") or Cuts()


def _qwen3_vl(model: Model) -> Cuts:
    """An image's features would enter its first blocks beside the hidden state. For text they are zeros."""
    return Cuts(stated={"n_deepstack_layers": (UINT32, 0)})


def _mistral3(model: Model) -> Cuts:
    return _unless(model, "realtime_delay_tokens") or Cuts()


def _unless(model: Model, *keys: str) -> Cuts | None:
    for key in filter(model.keys.get, keys):
        return Cuts(f"no cut has been shown equal to the whole where {model.architecture}.{key} is set")
    return None


CUTTABLE: dict[str, Callable[[Model], Cuts]] = {
    "cohere2": _windowed(4),
    "command-r": _command_r,
    "deepseek2": _deepseek2,
    "deepseek32": _plain,
    "dots1": _plain,
    "ernie4_5": _plain,
    "ernie4_5-moe": _ernie_experts,
    "exaone4": _exaone4,
    "falcon-h1": _plain,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm-dsa": _glm_dsa,
    "glm4": _plain,
    "glm4moe": _plain,
    "gpt-oss": _windowed(2),
    "granite": _granite,
    "granitehybrid": _hybrid,
    "granitemoe": _plain,
    "hunyuan-dense": _plain,
    "hunyuan-moe": _plain,
    "lfm2": _lfm2,
    "lfm2moe": _hybrid,
    "llama": _plain,
    "mamba2": _plain,
    "minimax-m2": _plain,
    "mistral3": _mistral3,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "olmo2": _windowed(4, optional=True),
    "olmoe": _plain,
    "phi3": _plain,
    "qwen2": _plain,
    "qwen2moe": _plain,
    "qwen3": _plain,
    "qwen35": _gated_delta,
    "qwen35moe": _gated_delta,
    "qwen3moe": _plain,
    "qwen3next": _gated_delta,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
    "seed_oss": _plain,
    "starcoder2": _plain,
}
