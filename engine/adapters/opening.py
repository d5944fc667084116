"""Opens an adapter from a folder or the Hub, and checks all of it against the model."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from peerd.engine.adapters.adapter import Adapter, Change, Layer
from peerd.engine.adapters.peft_config import LoraConfig, Unusable, unsupported
from peerd.engine.files.checkpoint import open_source, read_json
from peerd.engine.files.hub import HubModel
from peerd.engine.files.memo import file_hash
from peerd.engine.files.sources import Source
from peerd.engine.files.stamps import HashedFiles, changed
from peerd.engine.files.weights import STORAGE, Safetensors, read_header, readable
from peerd.protocol import limits
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import AdapterId, Blocks, Manifest
from peerd.protocol.requests.options import show

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_END_OF_MODEL = re.compile(r"(^|\.)(lm_head|embed_out|embed_tokens|wte)$")
_HUB_NAME = re.compile(r"\w[\w.-]*/(?:meta-)?([\w.-]+?)(?:(?:-unsloth)?-bnb-[48]bit)?")


def open_adapter(
    name: str, location: str, model: Manifest, layers: Sequence[Layer], progress: OnProgress
) -> Adapter:
    """`layers` are all the linear layers in the blocks of `model`."""
    try:
        with readable():
            return _open(name, open_source(location, None, progress, CONFIG), model, layers, progress)
    except Unusable as error:
        raise SetupError(f"The adapter {name} ({location}) {error}.") from None
    except re.error as error:
        raise SetupError(f"The adapter {name} ({location}) has a bad pattern in {CONFIG}: {error}.") from None


def _open(
    name: str, source: Source, model: Manifest, layers: Sequence[Layer], progress: OnProgress
) -> Adapter:
    if CONFIG not in source.files:
        raise Unusable(f"has no {CONFIG}. Give what peft's save_pretrained wrote")
    files = HashedFiles({CONFIG: source.fetch(CONFIG, progress)})
    config = LoraConfig.of(read_json(files, CONFIG, dict[str, Any]))
    _check_base(config.base_model_name_or_path or "", model)
    if WEIGHTS not in source.files:
        raise Unusable(
            f"has no {WEIGHTS}, and peerd never loads pickles such as adapter_model.bin, which can run code. "
            "Save it again with a recent peft"
        )
    path = source.fetch(WEIGHTS, progress)
    hashes = files.hashes | {WEIGHTS: file_hash(path, progress)}
    manifest = Manifest(source.name, source.revision, hashes)

    def open_weights(report: OnProgress) -> Safetensors:
        with readable():
            header = read_header(path)
            if file_hash(path, report) != hashes[WEIGHTS]:
                raise changed(path)
        return Safetensors({}, dict.fromkeys(header.entries, WEIGHTS), lambda _: header)

    changes = _fit(config, open_weights(progress), layers, model)
    adapter = Adapter(AdapterId.of(name, manifest), changes, open_weights)
    _check_values(adapter, progress)
    if isinstance(source, HubModel):
        source.remember(manifest)
    return adapter


def _made_for_another(model: Manifest, evidence: str) -> Unusable:
    return Unusable(f"was made for another model than {model.name}: {evidence}. Use one made for this model")


def _check_base(base: str, model: Manifest) -> None:
    """Only two Hub names can clearly differ. A mirror has another owner, and perhaps is quantised."""
    theirs, ours = (_HUB_NAME.fullmatch(name.lower()) for name in (base, model.name))
    if model.revision and theirs and ours and theirs[1] != ours[1]:
        raise _made_for_another(model, f"its base_model_name_or_path is {base}")


def _fit(
    config: LoraConfig, weights: Safetensors, layers: Sequence[Layer], model: Manifest
) -> dict[Layer, Change]:
    known = {layer.name: layer for layer in layers}
    changes = {}
    for tensor in weights:
        factor = _FACTOR.fullmatch(tensor)
        if factor is None or _END_OF_MODEL.search(factor[1]):
            raise unsupported(f"holds the tensor {tensor[:200]!r}")
        if factor[1] not in known:
            raise _made_for_another(model, f"no block has a linear layer {factor[1][:200]!r}")
        changes[known[factor[1]]] = config.change(known[factor[1]])
    if not changes:
        raise Unusable("holds no tensors. Save it again with peft")
    for layer, change in changes.items():
        _check_shapes(weights, layer, change.rank, model)
    for layer in layers:
        if (targeted := config.targets(layer)) and layer not in changes:
            raise _made_for_another(model, f"it targets {layer.name}, but has no weights for it")
        if targeted is False and layer in changes:
            raise Unusable(f"has weights for {layer.name}, which its config does not target. Save it again")
    return changes


def _check_shapes(weights: Safetensors, layer: Layer, rank: int, model: Manifest) -> None:
    if rank > limits.ADAPTER_RANK:
        raise Unusable(
            f"has the rank {show(rank)}, and the limit is {limits.ADAPTER_RANK}. Use a smaller one"
        )
    for factor, shape in (("A", (rank, layer.inputs)), ("B", (layer.outputs, rank))):
        if (tensor := layer.tensor(factor)) not in weights:
            raise Unusable(f"lacks the tensor {tensor}. Use a complete copy")
        dtype, found = weights.describe(tensor)
        if dtype not in STORAGE:
            raise Unusable(f"stores {tensor} as {show(dtype)}. Save it in 16 or 32 bits")
        if found != shape:
            raise _made_for_another(model, f"{tensor} has the shape {found}, where rank {rank} needs {shape}")


def _check_values(adapter: Adapter, progress: OnProgress) -> None:
    """Of every block, since a peer may move. One block is in memory at a time."""
    blocks = sorted({layer.block for layer in adapter.changes})
    for done, block in enumerate(blocks, 1):
        for name, factors in adapter.read(Blocks(block, block + 1), lambda *_: None).items():
            if not all(np.isfinite(factor).all() for factor in factors):
                raise Unusable(f"has values that are not finite for {name}. Use an earlier checkpoint of it")
        progress(f"Checking adapter {adapter.id.name}", done, len(blocks))
