"""Opens one of a swarm's models with the help of its members."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from peerd.engine.files.checkpoint import Checkpoint, SafetensorsCheckpoint, open_found
from peerd.engine.files.gguf.checkpoint import GgufCheckpoint, part_names
from peerd.engine.files.gguf.sources.finding import find_by_name, without_host
from peerd.engine.files.gguf.sources.part import Found, Part
from peerd.engine.files.hub_cache import is_sha256
from peerd.engine.files.shared.file import SharedFile
from peerd.engine.files.shared.members import Members
from peerd.engine.files.shared.part import SharedPart
from peerd.engine.files.shared.shards import SharedSafetensors
from peerd.engine.files.shared.source import SharedSource
from peerd.engine.files.weights import readable
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest


def is_hub_name_of(model: str, manifest: Manifest) -> bool:
    """Whether it plainly means the swarm's model, so that the Hub need not be asked."""
    name, _, revision = without_host(model).partition("@")
    if not manifest.revision or revision not in ("", manifest.revision) or os.path.exists(model):
        return False
    return name.lower() in (manifest.name.lower(), manifest.name.partition(":")[0].lower())


def open_shared(
    manifest: Manifest,
    members: Members,
    progress: OnProgress,
    vet: Callable[[Checkpoint], object] = lambda _: None,
) -> Checkpoint:
    """The Hub, or the path in the model's name, is tried only for what no member has."""
    if not all(map(is_sha256, manifest.all_files.values())):  # They become the names of folders.
        raise SetupError(f"The swarm's description of {manifest.name} is damaged. Join at another peer.")
    if set(names := part_names(len(manifest.files))) == manifest.files.keys():
        origins = [partial(_origin_of_part, manifest, index) for index in range(len(names))]
        parts = [
            SharedPart(manifest, name, members, origin) for name, origin in zip(names, origins, strict=True)
        ]
        with suppress(SetupError):
            if manifest.revision is None and _origin_of_part(manifest, 0, progress):
                for part in parts:
                    part.file.is_at_origin = True
        return open_found(Found(manifest.name, parts, manifest.revision), manifest, progress, vet)
    source = SharedSource(manifest, members)
    checkpoint = share(open_found(source, manifest, progress, vet), members)
    for file in shared_files(checkpoint):
        file.is_at_origin = source.origin is not None and source.origin.has(file.name)
    return checkpoint


def share(checkpoint: Checkpoint, members: Members) -> Checkpoint:
    """Lets a model that was opened by its name take its weights from members too, and offer its own."""
    if shared_files(checkpoint):
        return checkpoint
    if isinstance(checkpoint, SafetensorsCheckpoint):
        return SharedSafetensors.around(checkpoint, members)
    assert isinstance(checkpoint, GgufCheckpoint), "there are two formats"
    named = zip(checkpoint.parts, part_names(len(checkpoint.parts)), strict=True)
    parts = [SharedPart.around(part, checkpoint.info.manifest, name, members) for part, name in named]
    return dataclasses.replace(checkpoint, parts=parts)


def shared_files(checkpoint: Checkpoint) -> list[SharedFile]:
    if isinstance(checkpoint, GgufCheckpoint):
        return [part.file for part in checkpoint.parts if isinstance(part, SharedPart)]
    return list(checkpoint.shared.values()) if isinstance(checkpoint, SharedSafetensors) else []


def can_get_blocks(checkpoint: Checkpoint, *, has_some: bool) -> bool:
    """Without the Hub. Members may lack some, so a peer that has blocks to fall back on needs all there."""
    offers = [file.offered_pieces() for file in shared_files(checkpoint)]
    return all(whole for _, whole in offers) or (not has_some and any(some for some, _ in offers))


def _origin_of_part(manifest: Manifest, index: int, progress: OnProgress) -> Part:
    with readable():
        found = find_by_name(manifest.name, manifest, progress)
    if found is None or len(found.parts) != len(manifest.files):
        raise SetupError(f"{manifest.name} here is another model than the swarm's.")
    return found.parts[index]
