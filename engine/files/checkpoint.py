"""A model's files and identity, from any name that a user may give it."""

import functools
import json
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

import msgspec

from peerd.engine.files.disk.records import note_model
from peerd.engine.files.generation_config import GENERATION, GenerationConfig, left_in_config, read_generation
from peerd.engine.files.gguf.checkpoint import open_gguf, outline_gguf
from peerd.engine.files.gguf.sources.file_names import has_gguf_suffix
from peerd.engine.files.gguf.sources.finding import find_by_name, find_in_source, without_host
from peerd.engine.files.gguf.sources.part import Found
from peerd.engine.files.gguf.weights import GgufWeights
from peerd.engine.files.hub import HubModel, open_hub
from peerd.engine.files.memo import file_hash, note_copy
from peerd.engine.files.model_config import describe_model
from peerd.engine.files.shards import files_of_span
from peerd.engine.files.sources import NAMED_TEMPLATES, Folder, Source, check_revision
from peerd.engine.files.stamps import HashedFiles
from peerd.engine.files.text_model import is_text, text_config
from peerd.engine.files.unusable import other_format
from peerd.engine.files.weights import Header, Safetensors, damaged, read_header, readable
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import DECODE_ERRORS, OtherModel, SetupError
from peerd.protocol.model import Blocks, Manifest, ModelInfo
from peerd.protocol.routes.routing import missing_blocks

T = TypeVar("T")

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEXT_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")


class Index(msgspec.Struct, frozen=True):
    # Plain names only, so that an index cannot point outside its model.
    weight_map: dict[str, Annotated[str, msgspec.Meta(pattern=r"^[^/\\]+\.safetensors$")]]


class _AddedToken(msgspec.Struct, frozen=True):
    content: str
    id: int = 0


class _TokenizerFile(msgspec.Struct, frozen=True):
    """What any of the tokenizer's files may say of its end token."""

    eos_token: str | _AddedToken | None = None
    added_tokens: list[_AddedToken] = []
    added_tokens_decoder: dict[int, _AddedToken] = {}


class Checkpoint(Protocol):
    """A model in safetensors or GGUF. Where `tied` is asked, the head may be the embedding."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def config(self) -> Mapping[str, Any]:
        """Of the text model."""

    @property
    def files(self) -> Mapping[str, Path]:
        """The tokenizer and other small files, in one folder, by the names that transformers gives them."""

    @property
    def can_download(self) -> bool: ...

    def weights(self, progress: OnProgress) -> Safetensors | GgufWeights:
        """They are fetched, and checked against the manifest, when they are first needed."""

    def blocks_on_disk(self, *, tied: bool) -> list[Blocks]:
        """The runs of blocks that can be loaded without a download."""

    def prefetch(self, blocks: Blocks, progress: OnProgress) -> None:
        """Downloads ahead what `blocks` need, where that is quicker than as they load."""

    def fetch_weights(self, progress: OnProgress) -> None:
        """Downloads all."""

    def download_bytes(self, blocks: Blocks, *, tied: bool, progress: OnProgress) -> int | None:
        """What a machine with nothing of the model must get to load `blocks`, at most, if known."""

    def advice(self, machines: int) -> list[str]:
        """What to know about the files before running them on so many machines."""


@dataclass(frozen=True)
class SafetensorsCheckpoint:
    info: ModelInfo
    config: Mapping[str, Any]
    files: Mapping[str, Path]
    shards: Mapping[str, str] | None  # each tensor's file, unless there is only one
    source: Source
    _sizes: dict[str, int | None] = field(default_factory=dict)  # of the weight files, once asked for

    @property
    def weight_files(self) -> list[str]:
        return _weight_files(self.shards)

    def weights(self, progress: OnProgress) -> Safetensors:
        open_file = functools.cache(functools.partial(self.open_whole, progress=progress))
        files = self.shards or dict.fromkeys(open_file(WEIGHTS).entries, WEIGHTS)
        return Safetensors(self.config, files, open_file)

    def open_whole(self, file: str, progress: OnProgress) -> Header:
        with readable():
            path = self.source.fetch(file, progress)
            header = read_header(path)
            if file_hash(path, progress) != self.info.manifest.files[file]:
                raise damaged(path, f"does not have the hash that {self.info.manifest} gives it")
        note_copy(self.info.manifest.files[file], path)
        return header

    @property
    def can_download(self) -> bool:
        return isinstance(self.source, HubModel)

    def blocks_on_disk(self, *, tied: bool) -> list[Blocks]:
        total, present = self.info.blocks, set(filter(self.source.has, self.weight_files))
        if len(present) == len(self.weight_files):
            return [Blocks(0, total)]
        singles = (Blocks(block, block + 1) for block in range(total))
        absent = (
            single
            for single in singles
            if not (self.shards and files_of_span(self.shards, single, total, tied=tied) <= present)
        )
        return missing_blocks(absent, total)

    def prefetch(self, blocks: Blocks, progress: OnProgress) -> None:
        """Only the loader knows which files it needs, and with kept quantised weights it needs none."""

    def fetch_weights(self, progress: OnProgress) -> None:
        weights = self.weights(progress)
        for name in filter(is_text, weights):
            weights.describe(name)

    def download_bytes(self, blocks: Blocks, *, tied: bool, progress: OnProgress) -> int | None:
        if not self._sizes:
            self._sizes.update(
                dict.fromkeys(self.weight_files) | self.source.sizes(self.weight_files, progress)
            )
        files = files_of_span(self.shards, blocks, self.info.blocks, tied=tied) if self.shards else {WEIGHTS}
        sizes = [self._sizes[file] for file in files]
        return None if None in sizes else sum(filter(None, sizes))

    def advice(self, machines: int) -> list[str]:
        if self.shards:
            return []
        if WEIGHTS not in self.source.files:
            return [f"{self.source.name} has no weights yet. The peers will need them, and the tokenizer."]
        if machines > 1:
            return ["The weights are one file, but a machine takes only its part of them from another peer."]
        return []


def open_checkpoint(
    model: str,
    *,
    expected: Manifest | None = None,
    progress: OnProgress,
    vet: Callable[[Checkpoint], object] = lambda _: None,
) -> Checkpoint:
    """Fetches the small files but no weights. Refuses any model but the `expected` one.

    `vet` may refuse a GGUF model by its outline, before its files are hashed.
    """
    with readable():
        source = _find(model, expected, progress)
    return open_found(source, expected, progress, vet, pinned="@" in model)


def open_found(
    source: Source | Found,
    expected: Manifest | None,
    progress: OnProgress,
    vet: Callable[[Checkpoint], object],
    *,
    pinned: bool = False,
) -> Checkpoint:
    """`pinned` says that the user gave a revision."""
    checkpoint: Checkpoint
    if isinstance(source, Found):
        with readable():
            checkpoint = open_gguf(source, expected, progress, vet)
    else:
        checkpoint = _open_safetensors(source, expected, progress, pinned)
    note_model(checkpoint.info.manifest, folder_of(checkpoint))
    return checkpoint


def _open_safetensors(
    source: Source, expected: Manifest | None, progress: OnProgress, pinned: bool
) -> SafetensorsCheckpoint:
    with readable():
        extras = [file for file in NAMED_TEMPLATES.values() if file in source.files]
        files = HashedFiles({file: source.fetch(file, progress) for file in _small_files(source) + extras})
        config = read_json(files, CONFIG, dict[str, Any])
        generation, end_tokens = _generation(source.name, files, config), _tokenizers_end(files)
        shards = read_json(files, INDEX, Index).weight_map if INDEX in files else None
        hashes = dict(files.hashes)
        for file in _weight_files(shards):
            hashes[file] = source.weights_hash(file, progress)
    extra_hashes = {file: hashes.pop(file) for file in extras}
    manifest = Manifest(source.name, source.revision, hashes, extras=extra_hashes)
    info = describe_model(manifest, config, generation, end_tokens)
    if isinstance(source, HubModel):
        source.remember(manifest)
    if expected and expected.digest != manifest.digest:
        differing = sorted({file for file, _ in hashes.items() ^ expected.files.items()})
        revision = f" (--revision {expected.revision})" if expected.revision and pinned else ""
        raise OtherModel(
            f"The swarm runs {expected}{revision}, but this peer was given {manifest}; they differ in "
            f"{', '.join(differing[:3])}{' and more' if differing[3:] else ''}."
        )
    return SafetensorsCheckpoint(info, text_config(config), files, shards, source)


def outline_checkpoint(model: str, progress: OnProgress) -> Checkpoint:
    """Enough to size a model. It has no hashes, so nothing can be loaded from it."""
    with readable():
        if isinstance(source := _find(model, None, progress), Found):
            return outline_gguf(source, progress)
        _check_format(source, needs_weights=isinstance(source, HubModel))
        files = {file: source.fetch(file, progress) for file in (CONFIG, *_index(source.files))}
        config = read_json(files, CONFIG, dict[str, Any])
        shards = read_json(files, INDEX, Index).weight_map if INDEX in files else None
    info = describe_model(Manifest(source.name, source.revision, {}), config, GenerationConfig())
    return SafetensorsCheckpoint(info, text_config(config), files, shards, source)


def folder_of(checkpoint: Checkpoint) -> Path:
    """Where transformers finds its tokenizer."""
    return next(iter(checkpoint.files.values())).parent


def read_json(files: Mapping[str, Path], file: str, kind: type[T]) -> T:
    """An absent file reads as an empty object."""
    try:
        # The standard parser, since configs may hold Infinity or start with a byte order mark.
        return msgspec.convert(json.loads(files[file].read_bytes()) if file in files else {}, kind)
    except ValueError as error:
        raise damaged(files[file], f"is not valid ({error})") from error


def _generation(name: str, files: Mapping[str, Path], config: Mapping[str, Any]) -> GenerationConfig:
    file = GENERATION if GENERATION in files else CONFIG
    settings = read_json(files, file, dict[str, Any]) if file == GENERATION else left_in_config(config)
    try:
        return read_generation(name, settings)
    except msgspec.ValidationError as error:
        raise damaged(files[file], f"is not valid ({error})") from error


def _tokenizers_end(files: Mapping[str, Path]) -> list[int]:
    """Some configs lack the token that ends a turn, as Qwen3.5's does."""

    def read(file: str) -> _TokenizerFile:
        with suppress(KeyError, *DECODE_ERRORS):  # Whoever loads the tokenizer names a damaged file.
            return msgspec.json.decode(files[file].read_bytes().removeprefix(BOM_UTF8), type=_TokenizerFile)
        return _TokenizerFile()

    settings = read("tokenizer_config.json")
    if (end := settings.eos_token or read("special_tokens_map.json").eos_token) is None:
        return []
    text = end if isinstance(end, str) else end.content
    declared = [id_ for id_, token in settings.added_tokens_decoder.items() if token.content == text]
    return declared or [token.id for token in read(TOKENIZER).added_tokens if token.content == text]


def open_source(
    model: str, expected: Manifest | None, progress: OnProgress, config: str = CONFIG, use: str = ""
) -> Source:
    """`model` is a folder, a Hub name, or NAME@REVISION."""
    path = _path(model)
    if model and path.is_dir():
        return Folder(path.resolve(), str(path.resolve()), None, expected)
    name, at, revision = model.partition("@")
    if at and name and _path(name).is_dir():
        raise SetupError(f"{name} is a folder, which has no revisions. Leave the revision out.")
    if path.is_file():
        raise SetupError(f"{model} is a file. Give the folder that holds {config} and safetensors weights.")
    if path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1 or name.endswith("/"):
        raise SetupError(
            f"There is no folder or GGUF file {model}. Check the path, or give a Hub name as owner/name."
        )
    if at:
        check_revision(name, revision)
    return open_hub(name, revision or None, expected, progress, config, use)


def _find(model: str, expected: Manifest | None, progress: OnProgress) -> Source | Found:
    """Where there are both kinds, safetensors come first."""
    model = without_host(model)
    if found := find_by_name(model, expected, progress):
        return found
    source = open_source(model, expected, progress)
    if WEIGHTS in source.files or INDEX in source.files or not any(map(has_gguf_suffix, source.files)):
        return source
    return find_in_source(source, model, expected, progress)


def _path(model: str) -> Path:
    try:
        return Path(model).expanduser()
    except RuntimeError:  # an unknown user's home
        return Path(model)


def _check_format(source: Source, *, needs_weights: bool) -> None:
    name, present = source.name, source.files
    if WEIGHTS not in present and INDEX not in present:
        if refusal := other_format(name, present, source.original):
            raise refusal
        if needs_weights:
            raise SetupError(f"{name} has no {WEIGHTS} or {INDEX}. Use a model in safetensors or GGUF.")
    if CONFIG not in present:
        raise SetupError(f"{name} has no {CONFIG}. Use a model in the transformers format.")


def _index(present: Collection[str]) -> list[str]:
    """As in transformers, a single file comes before shards."""
    return [INDEX] if INDEX in present and WEIGHTS not in present else []


def _weight_files(shards: Mapping[str, str] | None) -> list[str]:
    return sorted(set(shards.values())) if shards else [WEIGHTS]


def _small_files(source: Source) -> list[str]:
    """The files beside the weights that shape a model's answers."""
    _check_format(source, needs_weights=True)
    name, present = source.name, source.files
    tokenizer = [TOKENIZER] if TOKENIZER in present else OLDER_TOKENIZER_FILES
    if not any(file in present for file in tokenizer):
        raise SetupError(f"{name} has no {TOKENIZER}. Save the model's tokenizer beside its weights.")
    return [
        file for file in (CONFIG, GENERATION, *tokenizer, *TEXT_FILES, *_index(present)) if file in present
    ]
