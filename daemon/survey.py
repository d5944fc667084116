"""What each of this machine's devices could hold of a model, how fast, and on which engine."""

import dataclasses
from typing import NamedTuple

from humanfriendly import format_size

from peerd.daemon.preparing import Loader
from peerd.engine.choice import EngineOptions, choose_path, whole_only
from peerd.engine.engines import footprint
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.gguf.storage import Storage
from peerd.engine.hardware.bandwidth import bytes_per_second
from peerd.engine.hardware.devices import Device, choose_devices, unused_gpus
from peerd.engine.hardware.resources import usable_memory
from peerd.engine.hardware.spilling import expert_share, mixed_speed
from peerd.protocol.doctor.examination import UnusedGpu
from peerd.protocol.errors import DoesNotFit
from peerd.protocol.membership.records import DeviceOffer
from peerd.protocol.model import Blocks
from peerd.protocol.placing.sharing import least_tokens


class Place(NamedTuple):
    options: EngineOptions
    offered: DeviceOffer


class Survey(NamedTuple):
    places: list[Place]
    blocks: Blocks | None  # None if the peer is to choose them
    unused_gpus: list[UnusedGpu]


def survey(loader: Loader, checkpoint: Checkpoint, common: EngineOptions, spent: int) -> Survey:
    """`spent` is the RAM that the draft and the encoder took."""
    settings = loader.settings
    devices = choose_devices(settings.device, checkpoint, common)
    places = [_place(loader, checkpoint, common, device, spent) for device in devices]
    blocks = settings.blocks if isinstance(settings.blocks, Blocks) else None
    if reason := whole_only(checkpoint, places[0].options):
        blocks = blocks or Blocks(0, checkpoint.info.blocks)
        _check_whole_fits(loader, checkpoint, places[0].offered, reason)
        loader.log.info("holding every block, since this model runs only whole", reason=reason)
    unused = unused_gpus(settings.device, devices, checkpoint, common)
    for gpu in unused:
        loader.log.warning("a GPU is left unused", gpu=gpu.name, reason=gpu.reason, fix=gpu.fix)
    return Survey(places, blocks, unused)


def _place(
    loader: Loader, checkpoint: Checkpoint, common: EngineOptions, device: Device, spent: int
) -> Place:
    options, storage = dataclasses.replace(common, device=device.name), Storage.of(checkpoint.config)
    sizes = footprint(checkpoint, options)
    if device.free_bytes is None:
        memory = _ram(loader) - spent
    else:
        memory = min(device.free_bytes, loader.settings.memory or device.free_bytes)
        memory = max(0, memory - spent) if device.shares_ram else memory
    speed = device.bytes_per_second or (bytes_per_second(device.name, options.threads) if memory else 1)
    if storage and not device.shares_ram:
        options = dataclasses.replace(options, device_bytes=memory)
    if storage and device.spills:
        own, memory = memory, memory + _ram(loader) - spent
        ram_speed = bytes_per_second("cpu", options.threads)
        speed = mixed_speed(sizes, expert_share(storage), own, memory, speed, ram_speed)
    return Place(options, DeviceOffer(sizes, memory, speed))


def _ram(loader: Loader) -> int:
    if loader.memory > (limit := usable_memory().total):
        loader.log.warning(
            "--memory is more than this machine or container has, so the peer may be killed",
            limit=format_size(limit),
        )
    return loader.memory


def _check_whole_fits(loader: Loader, checkpoint: Checkpoint, offered: DeviceOffer, reason: str) -> None:
    sizes, blocks = offered.footprint, Blocks(0, checkpoint.info.blocks)
    tokens = least_tokens(loader.max_length(checkpoint))
    weights = sizes.weights(blocks)
    cache = loader.settings.attn_cache_size or sizes.cache.size(blocks.count, tokens)
    if weights + cache > offered.memory:
        raise DoesNotFit(
            f"{checkpoint.info.manifest.name} runs only whole: {reason}. It needs {format_size(weights)} of "
            f"weights and {format_size(cache)} of cache, and this peer may use "
            f"{format_size(offered.memory)}. Raise --memory, use a smaller GGUF file, or use `--blocks none` "
            "to be only an entry."
        )


def log_engines(loader: Loader, checkpoint: Checkpoint, places: list[Place]) -> None:
    devices: dict[tuple[str, str | None], list[str]] = {}
    for place in places:
        devices.setdefault(choose_path(checkpoint, place.options), []).append(place.options.device)
    for (engine, declined), names in devices.items():
        if loader.settings.engine != "auto":
            reason = f"--engine {engine} was given"
        elif engine == "native":
            reason = "it runs this model on the CPU"
        else:
            reason = f"the native kernel declines: {declined or 'it runs only on the CPU'}"
        loader.log.info("chose an engine", engine=engine, devices=",".join(names), reason=reason)
