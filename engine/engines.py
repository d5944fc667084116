"""Says what a span will cost on its engine, and loads it."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import msgspec
import structlog

from peerd.engine import native
from peerd.engine.adapters import Adapter, open_adapter
from peerd.engine.backend import Backend
from peerd.engine.chat.model_text import load_text
from peerd.engine.choice import (
    EngineOptions,
    allow_fallback,
    choose_path,
    gguf_weights,
    wanted_path,
    whole_only,
)
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.gguf.storage import is_gguf
from peerd.engine.files.weights import Safetensors
from peerd.engine.llamacpp import costs, loading
from peerd.engine.runner import Runner
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.placing.placement import LONG_CONTEXT

log = structlog.get_logger()


def open_adapters(
    checkpoint: Checkpoint, named: Iterable[tuple[str, str]], progress: OnProgress
) -> tuple[Adapter, ...]:
    """From pairs of a name and a folder or Hub name. Both paths know a layer by the same name."""
    if is_gguf(checkpoint.config) and (reason := native.declines(checkpoint.config)):
        raise SetupError(
            f"An adapter for a GGUF model needs the native kernel, but {reason}. Leave out --adapter."
        )
    if native.declines(checkpoint.config) is None:
        layers = native.linear_layers(checkpoint.config)
    else:
        from peerd.engine import torch as torch_engine

        layers = torch_engine.linear_layers(torch_engine.SplitModel(checkpoint.config))
    return tuple(open_adapter(*pair, checkpoint.info.manifest, layers, progress) for pair in named)


def footprint(checkpoint: Checkpoint, options: EngineOptions) -> Footprint:
    """From the config alone."""
    config, (path, _) = checkpoint.config, wanted_path(checkpoint, options)
    if path == "llamacpp":
        return costs.footprint(gguf_weights(checkpoint, lambda *_: None).contents, checkpoint.info.blocks)
    if path == "native":
        # gpt-oss names no dtype. The only packing that the kernel takes comes with bfloat16.
        unnamed = "bfloat16" if config.get("quantization_config") else "float32"
        dtype = config.get("dtype") or config.get("torch_dtype") or unnamed
        return _native_footprint(checkpoint, dtype, options)
    return _torch_footprint(config, options)


def _torch_footprint(config: Mapping[str, Any], options: EngineOptions) -> Footprint:
    from peerd.engine import torch as torch_engine

    sizes = torch_engine.SplitModel(config).footprint(
        torch_engine.Numerics.choose(options.device, options.quantize, config)
    )
    return _with_adapters(sizes, options, torch_engine.adapter_bytes)


def _native_footprint(checkpoint: Checkpoint, dtype: str, options: EngineOptions) -> Footprint:
    sizes = native.footprint(checkpoint.config, dtype, options.formats)
    return _with_adapters(sizes, options, partial(native.adapter_bytes, checkpoint.config))


def _with_adapters(
    sizes: Footprint, options: EngineOptions, cost: Callable[[Adapter, int], int]
) -> Footprint:
    block_bytes = tuple(
        size + sum(cost(adapter, block) for adapter in options.adapters)
        for block, size in enumerate(sizes.block_bytes)
    )
    return msgspec.structs.replace(sizes, block_bytes=block_bytes)


def stored_footprint(
    checkpoint: Checkpoint, blocks: Blocks, options: EngineOptions, progress: OnProgress
) -> Footprint:
    """Like `footprint`, but fetches a shard if the stored dtype matters, since a config may misstate it."""
    if wanted_path(checkpoint, options)[0] == "llamacpp" and not whole_only(checkpoint, options):
        sizes, contents = footprint(checkpoint, options), gguf_weights(checkpoint, progress).contents
        block_bytes = list(sizes.block_bytes)
        block_bytes[blocks.start] += costs.padding_bytes(contents, blocks)
        return msgspec.structs.replace(sizes, block_bytes=tuple(block_bytes))
    if options.quantize != "none" or options.device != "cpu" or is_gguf(checkpoint.config):
        return footprint(checkpoint, options)
    weights = checkpoint.weights(progress)
    if choose_path(checkpoint, options)[0] == "native" and not native.declines_weights(weights, blocks):
        return _native_footprint(checkpoint, native.stored_dtype(weights, blocks), options)
    from peerd.engine import torch as torch_engine

    assert isinstance(weights, Safetensors), "a GGUF model has returned above"
    dtype = torch_engine.stored_dtype(torch_engine.SplitModel(checkpoint.config), weights, blocks.start)
    return _torch_footprint({**checkpoint.config, "dtype": dtype}, options)


def load_engine(
    checkpoint: Checkpoint,
    blocks: Blocks,
    options: EngineOptions,
    progress: OnProgress,
    cache_bytes: int | None = None,
) -> Runner:
    """llama.cpp allocates `cache_bytes` at once; without them, enough for a long context."""
    model = checkpoint.info
    if not Blocks(0, model.blocks).covers(blocks):
        raise SetupError(
            f"{model.manifest.name} has no blocks {blocks}. Choose a range within 0:{model.blocks}."
        )
    text = cache(partial(load_text, checkpoint))  # only a grammar needs it
    backend = load_backend(checkpoint, blocks, options, progress, cache_bytes)
    for digest, adapter in {adapter.id.digest: adapter for adapter in options.adapters}.items():
        backend.add_adapter(digest, adapter.read(blocks, progress))
    return Runner(
        backend,
        model,
        lambda grammar, check: text().follower(grammar, check),
        tuple(adapter.id for adapter in options.adapters),
    )


def load_backend(
    checkpoint: Checkpoint,
    blocks: Blocks,
    options: EngineOptions,
    progress: OnProgress,
    cache_bytes: int | None = None,
) -> Backend:
    path, _ = choose_path(checkpoint, options)
    if path == "llamacpp":
        if blocks.count < checkpoint.info.blocks and (reason := whole_only(checkpoint, options)):
            raise SetupError(f"{checkpoint.info.manifest.name} runs only whole on llama.cpp: {reason}.")
        cache_bytes = cache_bytes or footprint(checkpoint, options).cache.size(blocks.count, LONG_CONTEXT)
        resources = loading.Resources(options.threads, cache_bytes, options.device, options.device_bytes)
        return loading.load(gguf_weights(checkpoint, progress), blocks, resources, progress)
    if path == "native":
        if options.quantize != "none":
            return native.load_kept(
                checkpoint.config,
                checkpoint.info.manifest.digest,
                lambda: checkpoint.weights(progress),
                blocks,
                threads=options.threads,
                progress=progress,
                formats=options.formats,
            )
        weights = checkpoint.weights(progress)
        reason = native.declines_weights(weights, blocks)
        if reason is None:
            return native.load(
                weights, blocks, threads=options.threads, progress=progress, formats=options.formats
            )
        allow_fallback(checkpoint, options, reason)
        log.warning("the native kernel declined these weights, so transformers runs them", reason=reason)
    from peerd.engine import torch as torch_engine

    structure = torch_engine.SplitModel(
        checkpoint.config
    )  # Refuses what cannot be split, before any download.
    numerics = torch_engine.Numerics.choose(options.device, options.quantize, checkpoint.config)
    weights = checkpoint.weights(progress)
    assert isinstance(weights, Safetensors), "`allow_fallback` refuses a GGUF model"
    return torch_engine.load(structure, weights, blocks, numerics, options.threads, progress)
