"""Chooses how to run a span, says what it will cost, and loads it."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import msgspec
import structlog

from peerd.engine import llamacpp, native
from peerd.engine.adapters import Adapter, open_adapter
from peerd.engine.backend import Backend
from peerd.engine.chat.model_text import load_text
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.gguf.storage import Storage, is_gguf
from peerd.engine.files.gguf.weights import GgufWeights
from peerd.engine.files.weights import Safetensors
from peerd.engine.llamacpp import costs, loading
from peerd.engine.llamacpp.installation import BackEnd
from peerd.engine.llamacpp.renumbering import uncuttable
from peerd.engine.runner import Runner
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, Footprint
from peerd.protocol.placing.placement import LONG_CONTEXT
from peerd.protocol.weight_formats import CacheDtype, weight_format

log = structlog.get_logger()

GGUF_ON_CPU = "a GGUF model runs only on the CPU. Use --device cpu, or the model's safetensors on a GPU"


class NotInstalled(SetupError):
    """The model needs llama.cpp."""


@dataclass(frozen=True)
class EngineOptions:
    threads: int
    path: Literal["auto", "native", "llamacpp", "transformers"] = "auto"
    quantize: str = "none"
    cache_dtype: CacheDtype = "auto"  # auto: float16 for quantised weights, else float32
    device: str = "cpu"  # or "cuda:N", "mps", or another of llama.cpp's, such as "vulkan:N"
    adapters: tuple[Adapter, ...] = ()
    device_bytes: int | None = None  # what llama.cpp may put on the device, if not all; the rest is in RAM

    @property
    def formats(self) -> native.Formats:
        return native.Formats(self.quantize, self.cache_dtype)


def device_declines(options: EngineOptions) -> str | None:
    """Why the device cannot honour the other options, and what to do instead."""
    if options.device == "cpu":
        return None
    if options.path == "native":
        return "the native kernel runs only on the CPU. Use --device cpu, or --engine auto"
    if options.cache_dtype == "float32":
        return "a GPU keeps its cache in 16 bits. Use --device cpu, or leave --cache-dtype out"
    if options.quantize != "none" and weight_format(options.quantize).gpu_bits is None:
        return f"only the CPU runs {options.quantize} weights. Use --device cpu"
    if options.quantize != "none" and options.device == "mps":
        return f"MPS cannot run {options.quantize} weights. Use --device cpu, or do not quantise"
    if options.quantize != "none" and importlib.util.find_spec("torchao") is None:
        return "quantising on a GPU needs torchao. Install it with: pip install torchao"
    if weight_format(options.quantize).gpu_needs_bfloat16:
        from peerd.engine.torch.numerics import has_bfloat16

        if not has_bfloat16(options.device):
            return (
                f"{options.quantize} needs a GPU of compute capability 8.0 or later. "
                "Use int8, or --device cpu"
            )
    return None


def choose_path(checkpoint: Checkpoint, options: EngineOptions) -> tuple[str, str | None]:
    """The engine that will run it, and why the native kernel declined, if it did."""
    path, declined = wanted_path(checkpoint, options)
    if path == "llamacpp" and (missing := llamacpp.unavailable()):
        raise _not_installed(checkpoint.info.manifest.name, options.device, declined, missing)
    return path, declined


def wanted_path(checkpoint: Checkpoint, options: EngineOptions) -> tuple[str, str | None]:
    """The same, even if llama.cpp is not installed."""
    if is_gguf(checkpoint.config):
        return _gguf_path(checkpoint, options)
    if options.path == "llamacpp":
        raise SetupError(
            f"llama.cpp runs only GGUF files, and {checkpoint.info.manifest.name} is none. "
            "Give a GGUF file of that model, or leave out --engine."
        )
    if options.device != "cpu":
        if reason := device_declines(options):
            raise SetupError(f"{options.device} cannot run {checkpoint.info.manifest.name}: {reason}.")
        return "transformers", None
    if options.path == "transformers":
        _allow_fallback(checkpoint, options, "--engine transformers was given")
        return "transformers", None
    reason = native.declines(checkpoint.config)
    if reason is None:
        return "native", None
    _allow_fallback(checkpoint, options, reason)
    return "transformers", reason


def can_quantize(checkpoint: Checkpoint) -> bool:
    """Whether the CPU can run it with `--quantize`."""
    return not is_gguf(checkpoint.config) and native.declines(checkpoint.config) is None


def quantization_of(checkpoint: Checkpoint, options: EngineOptions) -> str:
    """What its spans will report: the choice of `--quantize`, or a GGUF file's own, such as Q4_K_M."""
    storage = Storage.of(checkpoint.config)
    return storage.quantization if storage else options.quantize


def _gguf_path(checkpoint: Checkpoint, options: EngineOptions) -> tuple[str, str | None]:
    name = checkpoint.info.manifest.name
    if options.path == "transformers":
        raise SetupError(f"{name} is a GGUF model, which transformers does not run. Leave out --engine.")
    if options.quantize != "none":
        raise SetupError(
            f"{name} is a GGUF model, which runs as it is stored, in {quantization_of(checkpoint, options)}. "
            "Leave out --quantize, and to save memory use a smaller GGUF file of it."
        )
    reason = None
    if options.path != "llamacpp":
        reason = (
            "it runs only on the CPU" if options.device != "cpu" else native.declines_gguf(checkpoint.config)
        )
        if reason is None:
            return "native", None
        reason = reason.removesuffix(" in config.json")
    if options.path == "native":
        raise SetupError(f"The native kernel cannot run {name}: {reason}. Leave out --engine.")
    if objection := llamacpp_declines(options):
        raise SetupError(f"{name} would run on llama.cpp, but {objection}.")
    return "llamacpp", reason


def llamacpp_declines(options: EngineOptions) -> str | None:
    """Why llama.cpp cannot honour the options, and what to do instead."""
    if options.adapters:
        return "that takes no adapters. Leave out --adapter, or use the native kernel on the CPU"
    if options.cache_dtype == "float32":
        return "that keeps its cache in 16 bits. Leave out --cache-dtype"
    return None


def whole_only(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    """Why the engine that would run this model cannot cut it."""
    if wanted_path(checkpoint, options)[0] != "llamacpp":
        return None
    return uncuttable(_gguf_weights(checkpoint, lambda *_: None).contents)


def _gguf_weights(checkpoint: Checkpoint, progress: OnProgress) -> GgufWeights:
    weights = checkpoint.weights(progress)
    assert isinstance(weights, GgufWeights), "only a GGUF model takes the llamacpp path"
    return weights


def _not_installed(name: str, device: str, declined: str | None, missing: str) -> NotInstalled:
    back_ends: dict[str, BackEnd] = {"cuda": "cuda", "mps": "metal", "vulkan": "vulkan"}
    line = llamacpp.install_line(back_ends.get(device.partition(":")[0], "cpu"))
    cause = f"The native kernel cannot run {name}: {declined}. " if declined else ""
    return NotInstalled(f"{cause}{'It' if cause else name} needs llama.cpp, but {missing}. Run: {line}")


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
        return costs.footprint(_gguf_weights(checkpoint, lambda *_: None).contents, checkpoint.info.blocks)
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
        return loading.load(_gguf_weights(checkpoint, progress), blocks, resources, progress)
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
        _allow_fallback(checkpoint, options, reason)
        log.warning("the native kernel declined these weights, so transformers runs them", reason=reason)
    from peerd.engine import torch as torch_engine

    structure = torch_engine.SplitModel(
        checkpoint.config
    )  # Refuses what cannot be split, before any download.
    numerics = torch_engine.Numerics.choose(options.device, options.quantize, checkpoint.config)
    weights = checkpoint.weights(progress)
    assert isinstance(weights, Safetensors), "`_allow_fallback` refuses a GGUF model"
    return torch_engine.load(structure, weights, blocks, numerics, options.threads, progress)


def _allow_fallback(checkpoint: Checkpoint, options: EngineOptions, reason: str) -> None:
    if is_gguf(checkpoint.config):
        raise SetupError(
            f"The native kernel cannot run {checkpoint.info.manifest.name}: {reason}. Add --engine llamacpp."
        )
    if options.path == "native":
        raise SetupError(
            f"The native kernel cannot run {checkpoint.info.manifest.name}: {reason}. Use --engine auto."
        )
    formats = options.formats
    if formats.quantize != "none" or formats.cache != "float32":
        wanted = "A float16 cache" if formats.quantize == "none" else f"Quantising to {formats.quantize}"
        flag = "--cache-dtype" if formats.quantize == "none" else "--quantize"
        raise SetupError(
            f"{wanted} needs the native kernel, but {checkpoint.info.manifest.name} runs through "
            f"transformers: {reason}. Leave out {flag}."
        )
