"""Chooses the engine for a model and some options, or says why none can run it."""

import importlib.util
from dataclasses import dataclass
from typing import Literal

from peerd.engine import llamacpp, native
from peerd.engine.adapters import Adapter
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.gguf.storage import Storage, block_of, is_gguf
from peerd.engine.files.gguf.weights import GgufWeights
from peerd.engine.installer import pip_install
from peerd.engine.llamacpp.renumbering import uncuttable
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.weight_formats import CacheDtype, weight_format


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
        return f"quantising on a GPU needs torchao. Install it with: {pip_install('torchao')}"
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
            f"llama.cpp runs only GGUF files, and {checkpoint.info.manifest.name} is not one. "
            "Give a GGUF file of that model, or leave out --engine."
        )
    if options.device != "cpu":
        if reason := device_declines(options):
            raise SetupError(f"{options.device} cannot run {checkpoint.info.manifest.name}: {reason}.")
        return "transformers", None
    if options.path == "transformers":
        allow_fallback(checkpoint, options, "--engine transformers was given")
        return "transformers", None
    reason = native.declines(checkpoint.config)
    if reason is None:
        return "native", None
    allow_fallback(checkpoint, options, reason)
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
    _check_has_blocks(checkpoint)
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


def _check_has_blocks(checkpoint: Checkpoint) -> None:
    """Only in families that the kernel knows, since a few others run one block's tensors in several."""
    storage, info = Storage.of(checkpoint.config), checkpoint.info
    assert storage is not None
    empty = set(range(info.blocks)) - set(map(block_of, storage.tensors))
    if empty and not storage.declined:
        raise SetupError(f"{info.manifest.name} lacks the tensors of block {min(empty)}. Download it again.")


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
    return uncuttable(gguf_weights(checkpoint, lambda *_: None).contents)


def gguf_weights(checkpoint: Checkpoint, progress: OnProgress) -> GgufWeights:
    weights = checkpoint.weights(progress)
    assert isinstance(weights, GgufWeights), "only a GGUF model takes the llamacpp path"
    return weights


def _not_installed(name: str, device: str, declined: str | None, missing: str) -> NotInstalled:
    subject = f"The native kernel cannot run {name}: {declined}. That" if declined else "--engine llamacpp"
    return NotInstalled(f"{subject} needs llama.cpp, but {missing}. Run: {llamacpp.install_line_for(device)}")


def allow_fallback(checkpoint: Checkpoint, options: EngineOptions, reason: str) -> None:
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
