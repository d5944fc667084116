"""From a GGUF model's tensors to a span on llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from peerd.engine.files.gguf.storage import EMBEDDING, HEAD
from peerd.engine.files.gguf.weights import GgufWeights
from peerd.engine.llamacpp.backend import LlamaBackend, Remote
from peerd.engine.llamacpp.costs import block_costs, logits_bytes
from peerd.engine.llamacpp.excerpt import Excerpt
from peerd.engine.llamacpp.installation import VERSION
from peerd.engine.llamacpp.messages import Load, Loaded
from peerd.engine.llamacpp.offload import plan_offload
from peerd.engine.llamacpp.renumbering import renumber, uncuttable
from peerd.engine.llamacpp.sizes import shape_of
from peerd.engine.llamacpp.supervisor import Supervisor
from peerd.protocol.engine import EngineInfo, OnProgress
from peerd.protocol.model import Blocks


@dataclass(frozen=True)
class Resources:
    threads: int
    cache_bytes: int
    device: str = "cpu"
    device_bytes: int | None = None  # None if the device holds all


class _LoadedRemote(Remote, Protocol):
    loaded: Loaded


def load(
    weights: GgufWeights,
    blocks: Blocks,
    resources: Resources,
    progress: OnProgress,
    start: Callable[[Excerpt, Load, tuple[int, int], OnProgress], _LoadedRemote] = Supervisor,
) -> LlamaBackend:
    contents, total = weights.contents, weights.block_count
    (vocabulary, width), has_head = contents.tensors[EMBEDDING].shape, blocks.end == total
    shown, whole_only = renumber(contents, blocks), uncuttable(contents) is not None
    assert blocks.count == total or not whole_only, "the choice of engine refuses that"
    excerpt = Excerpt(contents, shown, blocks, total, weights.read_range)

    costs, budget = block_costs(contents, total), resources.cache_bytes
    head_bytes = has_head * (
        contents.tensors.get(HEAD, contents.tensors[EMBEDDING]).size + logits_bytes(vocabulary)
    )
    offload = plan_offload(
        resources.device, resources.device_bytes, [costs[block] for block in shown.blocks], head_bytes, budget
    )
    outputs = [f"{shown.output}-{number}".encode() for number in range(len(shown.blocks))]
    request = Load(
        excerpt.size, blocks, has_head, whole_only, excerpt.table, offload, resources.threads, budget, outputs
    )
    remote = start(excerpt, request, (width, vocabulary * has_head), progress)
    quantization = weights.storage.quantization
    info = EngineInfo(
        blocks,
        "llamacpp",
        quantization,
        f"llamacpp-{VERSION}-{quantization}-{resources.device.partition(':')[0]}",
        rewinds=True,
        cache=shape_of(budget, remote.loaded.pages, remote.loaded.page, blocks.count, width),
    )
    return LlamaBackend(remote, info, vocabulary, whole_only=whole_only)
