"""Models in Ollama's store, where a manifest for each tag lists blobs that are named by their hashes."""

import os
import re
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from peerd.engine.files.generation_config import Fraction, Penalty
from peerd.engine.files.gguf.sources.local import LocalPart
from peerd.engine.files.gguf.sources.part import Found
from peerd.engine.files.notices import notices
from peerd.protocol import limits
from peerd.protocol.errors import DECODE_ERRORS, SetupError
from peerd.protocol.model import Stops

T = TypeVar("T")

PREFIX = "ollama:"
# A user's own, then those of the service as the install script, distributions and Snap set it up.
STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)

_WORD = r"\w[\w.-]*"
_NAME = re.compile(rf"(?:(?:({_WORD}(?::[0-9]+)?)/)?({_WORD})/)?({_WORD})(?::({_WORD}))?", re.ASCII)
_DEFAULTS = ("registry.ollama.ai", "library", "", "latest")
_LAYER = "application/vnd.ollama.image."
_JSON_BYTES = 1 << 20

_Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]


class _Layer(msgspec.Struct, frozen=True, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256[:-][0-9a-f]{64}\Z")]

    @property
    def sha256(self) -> str:
        return self.digest[-64:]


class _Manifest(msgspec.Struct, frozen=True):
    layers: list[_Layer] | None = None

    def of_kind(self, kind: str) -> list[_Layer]:
        return [layer for layer in self.layers or () if layer.media_type == _LAYER + kind]


class _Parameters(msgspec.Struct, frozen=True):
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: _Int32 | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = msgspec.field(
        default=None, name="repeat_penalty"
    )
    repetition_window: _Int32 | None = msgspec.field(default=None, name="repeat_last_n")
    typical_p: Fraction | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    mirostat: _Int32 | None = None
    stop: Stops | None = None


def find_in_ollama(name: str) -> Found:
    """`name` is as `ollama list` shows it."""
    store, path = _find_manifest(name)
    manifest = _read(path, _Manifest, name)

    def blob(layer: _Layer) -> Path:
        if not (file := store / "blobs" / f"sha256-{layer.sha256}").is_file():
            raise SetupError(f"Ollama's store lacks {file}. Run `ollama pull {name}`.")
        return file

    if manifest.of_kind("adapter"):
        raise SetupError(
            f"{PREFIX}{name} has an ADAPTER, which peerd cannot take from Ollama. Serve the model that it "
            "was made from, and give the adapter in peft's format with --adapter."
        )
    if not 0 < len(weights := manifest.of_kind("model")) <= limits.GGUF_PARTS:
        raise SetupError(
            f"{PREFIX}{name} has no GGUF weights on this machine, as with a cloud or MLX model. "
            "Use another tag."
        )
    if manifest.of_kind("system") or manifest.of_kind("messages"):
        notices().warning("the SYSTEM and MESSAGE of its Modelfile are not used", model=PREFIX + name)
    defaults: dict[str, int | float] = {}
    stops: tuple[str, ...] = ()
    for layer in manifest.of_kind("params"):
        given = msgspec.structs.asdict(_read(blob(layer), _Parameters, name))
        stops = given.pop("stop") or stops
        defaults |= {key: value for key, value in given.items() if value is not None}
    parts = [LocalPart(blob(layer), layer.sha256) for layer in weights]
    return Found(PREFIX + name, parts, None, defaults, stops)


def _find_manifest(name: str) -> tuple[Path, Path]:
    if not (shape := _NAME.fullmatch(name)):
        raise SetupError(f"{name!r} is not a name of Ollama's. Give one that `ollama list` shows.")
    *folders, tag = (word or default for word, default in zip(shape.groups(), _DEFAULTS, strict=True))
    chosen = os.environ.get("OLLAMA_MODELS", "").strip()
    stores = [Path(os.path.expanduser(store)) for store in ([chosen] if chosen else STORES)]
    tags, searched, locked = set[str](), [], []
    for store in stores:
        try:
            entries = _entries(store / "manifests")
            searched += [str(store)] if entries else []
            for word in folders:
                entries = _entries(entries[word.lower()]) if word.lower() in entries else {}
        except PermissionError:
            locked.append(store)
            continue
        if tag.lower() in entries:
            return store, entries[tag.lower()]
        tags |= {path.name for path in entries.values()}
    if tags:
        raise SetupError(
            f"Ollama has no tag {tag} of {folders[-1]}, only {', '.join(sorted(tags))}. "
            f"Give one of those after a colon, or run `ollama pull {name}`."
        )
    if locked:
        raise SetupError(
            f"You may not read Ollama's store, {locked[0]}. Join its group, with "
            "`sudo usermod -aG ollama $USER`, and log in again."
        )
    if searched:
        raise SetupError(f"{name} is not in {' or '.join(searched)}. Run `ollama pull {name}`.")
    raise SetupError(
        f"Ollama has no models in {stores[0]}{'' if chosen else ' or its other usual folders'}. "
        f"Run `ollama pull {name}`, or set OLLAMA_MODELS to the folder that holds `manifests` and `blobs`."
    )


def _entries(folder: Path) -> dict[str, Path]:
    """By their names in lower case, as Ollama ignores case."""
    try:
        return {path.name.lower(): path for path in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _read(path: Path, kind: type[T], name: str) -> T:
    with path.open("rb") as file:
        try:
            return msgspec.json.decode(file.read(_JSON_BYTES), type=kind)
        except DECODE_ERRORS as error:
            raise SetupError(f"{path} is not valid ({error}). Pull or create {name} again.") from error
