"""A GGUF model as a `Checkpoint`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from peerd.engine.files.disk.freeing import make_room
from peerd.engine.files.generation_config import GENERATION, GenerationConfig, read_generation
from peerd.engine.files.gguf.config import config_of
from peerd.engine.files.gguf.contents import Contents
from peerd.engine.files.gguf.header import contents_of
from peerd.engine.files.gguf.sources.part import Found, Identity, Part
from peerd.engine.files.gguf.text_cache import kept_text_files
from peerd.engine.files.gguf.weights import GgufWeights, tensors_of_span
from peerd.engine.files.model_config import describe_model
from peerd.engine.files.notices import notices
from peerd.engine.files.pieces.piece import Location
from peerd.engine.files.pieces.workers import side_by_side
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import OtherModel, SetupError
from peerd.protocol.membership.stock import Piece
from peerd.protocol.model import Blocks, Manifest, ModelInfo
from peerd.protocol.routes.routing import missing_blocks


@dataclass(frozen=True)
class GgufCheckpoint:
    info: ModelInfo
    config: Mapping[str, Any]
    files: Mapping[str, Path]
    contents: Contents
    parts: Sequence[Part]

    def weights(self, progress: OnProgress) -> GgufWeights:
        """Each tensor is fetched if need be, and checked, just before it is first read."""

        @functools.cache
        def locate(name: str) -> Location:
            tensor = self.contents.tensors[name]
            return self.parts[tensor.part].locate(Piece(tensor.offset, tensor.size), progress)

        def read(name: str, start: int, end: int) -> NDArray[np.uint8]:
            return locate(name).read(start, end) if start < end else np.empty(0, np.uint8)

        return GgufWeights(self.config, self.contents, read)

    @property
    def can_download(self) -> bool:
        return self.info.manifest.revision is not None

    def blocks_on_disk(self, *, tied: bool) -> list[Blocks]:
        singles = (Blocks(block, block + 1) for block in range(self.info.blocks))
        absent = (
            single
            for single in singles
            if not all(part.has(piece) for part, pieces in self._pieces(single) for piece in pieces)
        )
        return missing_blocks(absent, self.info.blocks)

    def prefetch(self, blocks: Blocks, progress: OnProgress) -> None:
        wanted = self._pieces(blocks)
        if coming := sum(part.claim(pieces) for part, pieces in wanted):
            make_room(coming, f"this peer's part of {self.info.manifest.name}")
        for part, pieces in wanted:
            part.fetch(pieces, progress)

    def fetch_weights(self, progress: OnProgress) -> None:
        self.prefetch(Blocks(0, self.info.blocks), progress)

    def download_bytes(self, blocks: Blocks, *, tied: bool, progress: OnProgress) -> int:
        return sum(
            piece.size for part, pieces in self._pieces(blocks) for piece in (part.header.pieces[0], *pieces)
        )

    def advice(self, machines: int) -> list[str]:
        return []

    def _pieces(self, blocks: Blocks) -> list[tuple[Part, list[Piece]]]:
        pieces: list[list[Piece]] = [[] for _ in self.parts]
        for name in tensors_of_span(self.config, self.contents, blocks):
            if (tensor := self.contents.tensors[name]).size:
                pieces[tensor.part].append(Piece(tensor.offset, tensor.size))
        return list(zip(self.parts, pieces, strict=True))


def part_names(count: int) -> list[str]:
    """Copies of a file go by many names, so a manifest has its own for them."""
    return [f"part-{number}.gguf" for number in range(1, count + 1)] if count > 1 else ["model.gguf"]


def open_gguf(
    found: Found, expected: Manifest | None, progress: OnProgress, vet: Callable[[GgufCheckpoint], object]
) -> GgufCheckpoint:
    """All else that can refuse a model comes before its hash, which may take a minute."""
    name, parts = found.name, found.parts
    names = part_names(len(parts))
    if expected:
        _check_same(found, expected, dict(zip(names, (part.stated_sha256 for part in parts), strict=True)))
    outline, headers = outline_gguf(found, progress), [part.header for part in parts]
    vet(outline)
    files = kept_text_files(name, headers[0])
    if "chat_template.jinja" not in files:
        notices().warning("the file has no chat template, so it takes only plain prompts", model=name)

    identities = dict(zip(names, _identify(found, names, expected, progress), strict=True))
    hashes = {file: identity.sha256 if identity else "" for file, identity in identities.items()}
    if expected:
        _check_same(found, expected, hashes)
    if any(part.header is not header for part, header in zip(parts, headers, strict=True)):
        outline, files = _outline(found), kept_text_files(name, parts[0].header)

    pieces = {file: identity.pieces for file, identity in identities.items() if identity and identity.pieces}
    defaults = dict(expected.defaults if expected else found.defaults)
    manifest = Manifest(name, found.revision, hashes, pieces, defaults, (expected or found).stops)
    try:
        settings = msgspec.json.decode(files[GENERATION].read_bytes()) | defaults
        info = describe_model(manifest, outline.config, read_generation(name, settings))
    except msgspec.ValidationError as error:
        raise SetupError(f"The sampling defaults of {manifest} are not valid: {error}.") from error
    _forget(parts[0], lambda key, _: key.startswith("tokenizer."))  # up to 100 MB, and now in `files`
    return GgufCheckpoint(info, outline.config, files, outline.contents, parts)


def outline_gguf(found: Found, progress: OnProgress) -> GgufCheckpoint:
    """From the headers alone."""
    for part in found.parts:
        part.open(progress)
        if part is not found.parts[0]:  # No list of a later part is ever read.
            _forget(part, lambda _, value: isinstance(value, list))
    return _outline(found)


def _outline(found: Found) -> GgufCheckpoint:
    contents = contents_of([part.header for part in found.parts])
    config = config_of(found.name, contents)
    info = describe_model(Manifest(found.name, found.revision, {}), config, GenerationConfig())
    return GgufCheckpoint(info, config, {}, contents, found.parts)


def _identify(
    found: Found, names: Sequence[str], expected: Manifest | None, progress: OnProgress
) -> list[Identity | None]:
    swarms = [Identity(expected.files[f], expected.pieces.get(f, b"")) if expected else None for f in names]
    tasks = [functools.partial(part.identify, each) for part, each in zip(found.parts, swarms, strict=True)]
    total = sum(part.header.file_size for part in found.parts)
    return side_by_side(tasks, f"Checking {found.name.rpartition('/')[2]}", total, progress)


def _check_same(found: Found, expected: Manifest, hashes: Mapping[str, str | None]) -> None:
    """A hash that is not known yet passes."""
    if hashes.keys() == expected.files.keys() and all(hashes[f] in (None, expected.files[f]) for f in hashes):
        return
    given = found.name
    if all(hashes.values()):
        given = str(Manifest(found.name, None, {file: str(sha256) for file, sha256 in hashes.items()}))
    same_name = expected.revision and expected.name == found.name
    pinned = f" (--revision {expected.revision})" if same_name else ""
    raise OtherModel(
        f"The swarm runs {expected}{pinned}, but this peer was given {given}, which is another model, or "
        "another quantisation or version of it."
    )


def _forget(part: Part, unneeded: Callable[[str, object], bool]) -> None:
    """As Python's objects, a header's values take many times their size in the file."""
    metadata = part.header.metadata
    for key in [key for key, value in metadata.items() if unneeded(key, value)]:
        del metadata[key]
