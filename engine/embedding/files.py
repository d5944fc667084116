"""An embedding model's files, some of which lie in the folders of its modules."""

from pathlib import Path
from typing import NoReturn, TypeVar

from peerd.engine.files.checkpoint import (
    CONFIG,
    INDEX,
    OLDER_TOKENIZER_FILES,
    TEXT_FILES,
    TOKENIZER,
    WEIGHTS,
    Index,
    open_source,
    read_json,
)
from peerd.engine.files.hub import HubModel
from peerd.engine.files.memo import file_hash
from peerd.engine.files.sources import Folder
from peerd.engine.files.unusable import other_format
from peerd.engine.files.weights import read_header
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest

T = TypeVar("T")

_VOCABULARIES = (*OLDER_TOKENIZER_FILES, "vocab.txt", "sentencepiece.bpe.model", "spiece.model")


class EncoderFiles:
    def __init__(self, model: str, progress: OnProgress) -> None:
        self.name = model
        self._progress = progress
        self._fetched: dict[str, Path] = {}
        if model.lower().endswith(".gguf") or model.startswith("ollama:"):
            raise self._no_weights()
        self._source = source = open_source(model, None, progress, use="embedding")
        if WEIGHTS not in source.files and INDEX not in source.files:
            raise other_format(model, source.files, source.original) or self._no_weights()
        if "adapter_config.json" in source.files:  # transformers would load the model that it names
            raise SetupError(f"{model} holds an adapter. Use a copy with the adapter merged in.")
        self._fetched[CONFIG] = source.fetch(CONFIG, progress) if self.has(CONFIG) else self._lacks(CONFIG)
        self.folder = self._fetched[CONFIG].parent

    def has(self, file: str) -> bool:
        in_subfolder = "/" in file and isinstance(self._source, Folder) and (self.folder / file).is_file()
        return in_subfolder or file in self._source.files

    def fetch(self, file: str) -> Path:
        if not self.has(file):
            self._lacks(file)
        listed = file in self._source.files
        self._fetched[file] = self._source.fetch(file, self._progress) if listed else self.folder / file
        return self._fetched[file]

    def read(self, file: str, kind: type[T]) -> T:
        """An absent file reads as an empty object."""
        return read_json({file: self.fetch(file)} if self.has(file) else {}, file, kind)

    def fetch_tokenizer(self) -> None:
        vocabularies = list(filter(self.has, _VOCABULARIES))
        if self.has(TOKENIZER) or not vocabularies:
            vocabularies = [TOKENIZER]
        for file in (*vocabularies, *filter(self.has, TEXT_FILES)):
            self.fetch(file)

    def fetch_weights(self) -> None:
        for file in (
            [WEIGHTS] if self.has(WEIGHTS) else sorted({*self.read(INDEX, Index).weight_map.values()})
        ):
            read_header(self.fetch(file))

    def remember(self) -> None:
        """Later starts keep to this commit, without the network, so that stored vectors stay comparable."""
        if isinstance(source := self._source, HubModel):
            hashes = {file: file_hash(path, self._progress) for file, path in self._fetched.items()}
            source.remember(Manifest(source.name, source.revision, hashes))

    def _lacks(self, file: str) -> NoReturn:
        raise SetupError(f"{self.name} has no {file}. Use a complete copy, with safetensors weights.")

    def _no_weights(self) -> SetupError:
        return SetupError(
            f"--embedding takes a folder or a Hub name with safetensors weights, which {self.name} is not. "
            "Try sentence-transformers/all-MiniLM-L6-v2."
        )
