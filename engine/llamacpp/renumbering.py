"""A span of a model's blocks, described to llama.cpp as a shorter model that computes the same."""

from collections import Counter
from typing import Any, NamedTuple

from peerd.engine.files.gguf.contents import Contents
from peerd.engine.files.gguf.hyperparameters import MOST_BLOCKS
from peerd.engine.llamacpp.cuttable import (
    CACHE_HEADS,
    CUTTABLE,
    DENSE,
    MLP_WIDTH,
    NEXTN,
    UINT32,
    Cuts,
    Model,
)
from peerd.protocol.model import Blocks

# Any architecture takes a list for these, but most then use its first value for every block.
_SIZES = (CACHE_HEADS, MLP_WIDTH, "attention.head_count", "expert_used_count", "expert_feed_forward_length")
_NOT_BY_BLOCK = ("sections", "labels")  # how the keys end whose lists may be as long as the model by chance


class Renumbered(NamedTuple):
    metadata: dict[str, tuple[int, Any]]  # the architecture's keys: value type (of a list's elements), value
    blocks: list[int]  # the span's, then any padding, which may repeat a block and is never computed
    factors: dict[str, float]  # multiply these F32 tensors, by their names in the file, as they load
    output: str = Cuts().output  # a block's result is the graph's node of this name, a dash and its number


def uncuttable(contents: Contents) -> str | None:
    """Why this model may only run whole, as a clause."""
    architecture = contents.metadata["general.architecture"]
    if architecture not in CUTTABLE:
        return f"no cut of the architecture {architecture} has been shown equal to the whole"
    if any(key.startswith("prism.hadamard.") for key in contents.metadata):
        return "it lists rotated weights by their blocks' numbers"
    try:
        model = Model(contents)
        if not 0 < model.depth <= MOST_BLOCKS:
            return f"llama.cpp takes from 1 to {MOST_BLOCKS} blocks"
        cuts = CUTTABLE[architecture](model)
        return cuts.refusal or _irregularity(model, cuts)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return f"it lacks a key of the architecture {architecture}, or has one of the wrong type"


def _irregularity(model: Model, cuts: Cuts) -> str | None:
    for key in _SIZES:
        if isinstance(values := model.keys.get(key), list):
            if len(values) != model.keys["block_count"]:
                return f"{model.architecture}.{key} does not have one value for each block"
            if key not in cuts.varying and len(set(model.each(key))) > 1:
                return f"its blocks differ in {model.architecture}.{key}"
    spare = _spare(model)
    if any(any(kind) and not any(kind[block] for block in spare) for kind in cuts.needed):
        return "llama.cpp needs a kind of block that is only among its leading dense ones"
    scaled = (f"blk.{block}.{name}" for block in range(model.depth) for name in cuts.factors)
    if name := next((name for name in scaled if model.contents.tensors[name].type != "F32"), None):
        return f"a part of it needs {name} scaled, which is not stored as F32"
    return None


def renumber(contents: Contents, blocks: Blocks) -> Renumbered:
    """Blocks that only guess ahead are dropped. Only all of an uncuttable model may be asked for."""
    model = Model(contents)
    prefix, shown = f"{model.architecture}.", list(range(blocks.start, blocks.end))
    keys = {key: (contents.kinds[prefix + key], value) for key, value in model.keys.items() if key != NEXTN}
    lengths, factors, cuts = {model.keys["block_count"]}, {}, Cuts()
    if _has_long_factors(model):
        # llama.cpp would turn to them by the size of a peer's cache. Our context ends before they apply.
        keys["rope.scaling.original_context_length"] = UINT32, 2**31 - 1
    if uncuttable(contents):
        assert blocks.count == model.depth
    else:
        cuts = CUTTABLE[model.architecture](model)
        keys |= cuts.stated
        lengths.add(model.depth)
        if blocks.count < model.depth:
            shown = _padded(model, cuts, shown)
            factors = {f"blk.{block}.{name}": by for block in shown for name, by in cuts.factors.items()}
        if DENSE in keys:
            keys[DENSE] = UINT32, sum(block < model.keys[DENSE] for block in shown)
    for key, (kind, value) in keys.items():
        if isinstance(value, list) and len(value) in lengths and not key.endswith(_NOT_BY_BLOCK):
            keys[key] = kind, [value[block] for block in shown]
    keys["block_count"] = UINT32, len(shown)
    return Renumbered({prefix + key: value for key, value in keys.items()}, shown, factors, cuts.output)


def _has_long_factors(model: Model) -> bool:
    """Of LongRoPE. Under YaRN, which no published file combines with them, the same key sets its ramp."""
    return (
        "rope_factors_long.weight" in model.contents.tensors and model.keys.get("rope.scaling.type") != "yarn"
    )


def _padded(model: Model, cuts: Cuts, span: list[int]) -> list[int]:
    sizes: Counter[str] = Counter()
    for name, tensor in model.contents.tensors.items():
        if name.startswith("blk."):
            sizes[name.split(".")[1]] += tensor.size
    spare, shown = sorted(_spare(model), key=lambda block: sizes[str(block)]), span.copy()
    for kind in cuts.needed:
        if any(kind) and not any(kind[block] for block in shown):
            shown.append(next(block for block in spare if kind[block]))
    while len(shown) in cuts.shunned:
        shown.append(shown[-1])
    return shown


def _spare(model: Model) -> range:
    """The blocks that may pad a span. A leading dense block cannot follow one with experts."""
    return range(model.keys.get(DENSE, 0), model.depth) or range(model.depth)
