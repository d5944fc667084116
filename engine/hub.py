"""A model on the Hugging Face Hub, pinned to one revision and kept in the Hub's usual cache."""

import contextlib
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging as hub_logging

from peerd.engine.download import Download, is_sha256
from peerd.engine.facts import recall, remember
from peerd.engine.hub_requests import ANSWER_SECONDS, HubUnreachable, ask
from peerd.engine.sources import Folder, Source
from peerd.protocol.engine import Progress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest


def open_hub(name: str, expected: Manifest | None, progress: Progress, config: str) -> Source:
    """Asks the Hub only about a model that neither the swarm nor an earlier start has described."""
    hub_logging.set_verbosity(logging.ERROR)
    try:
        cached = hub.try_to_load_from_cache(name, config)
    except errors.HFValidationError as error:
        raise SetupError(f"{name!r} is neither a folder nor a Hub name of the form OWNER/MODEL.") from error
    if expected and expected.name == name and expected.revision:
        return HubModel(name, expected.revision, expected.files, expected.files)

    snapshot = Path(cached).parent if isinstance(cached, str) else None
    known = recall(_key(name), Manifest)
    remembered = known and known.revision and HubModel(name, known.revision, known.files, known.files)
    # Another revision in the Hub's cache means that the user has updated the model since.
    if remembered and (snapshot is None or snapshot.name == remembered.revision):
        return remembered
    try:
        info = _describe(name, None, progress)
    except HubUnreachable:
        if remembered:
            return remembered
        if snapshot:
            return Folder(snapshot, name, snapshot.name, expected)
        raise
    files = info.siblings or []
    hashes = {file.rfilename: file.lfs.sha256 for file in files if file.lfs and is_sha256(file.lfs.sha256)}
    return HubModel(name, info.sha or "main", [file.rfilename for file in files], hashes, info)


def remember_manifest(manifest: Manifest) -> None:
    """Lets the next start do without the network."""
    if recall(_key(manifest.name), Manifest) != manifest:
        remember(_key(manifest.name), manifest)


class HubModel:
    def __init__(
        self,
        name: str,
        revision: str,
        files: Collection[str],
        hashes: Mapping[str, str],
        info: hub.ModelInfo | None = None,
    ) -> None:
        self.name = name
        self.revision = revision
        self.files = frozenset(files)
        self._hashes = hashes
        self._info = info

    @property
    def original(self) -> str | None:
        named = self._info.card_data.get("base_model") if self._info and self._info.card_data else None
        first = named[0] if isinstance(named, list) and named else named
        return first if isinstance(first, str) else None

    def has(self, file: str) -> bool:
        return self._cached(file) is not None

    def fetch(self, file: str, progress: Progress) -> Path:
        return self._cached(file) or Download(self.name, file, self._metadata(file, progress), progress).run()

    def weights_hash(self, file: str, progress: Progress) -> str:
        if file in self._hashes:
            return self._hashes[file]
        if is_sha256(etag := self._metadata(file, progress).etag or ""):
            return etag
        path = self.fetch(file, progress)
        return Folder(path.parent, self.name, self.revision, None).weights_hash(file, progress)

    def sizes(self, files: Collection[str], progress: Progress) -> dict[str, int]:
        sizes = {file: path.stat().st_size for file in files if (path := self._cached(file))}
        if missing := [file for file in files if file in self.files and file not in sizes]:
            with contextlib.suppress(HubUnreachable):
                info = self._info or _describe(self.name, self.revision, progress)
                listed = {file.rfilename: file.size for file in info.siblings or ()}
                for file in missing:
                    if size := listed.get(file) or self._metadata(file, progress).size:
                        sizes[file] = size
        return sizes

    def _cached(self, file: str) -> Path | None:
        cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def _metadata(self, file: str, progress: Progress) -> hub.HfFileMetadata:
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        return ask(self.name, lambda: hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS), progress, file)


def _describe(name: str, revision: str | None, progress: Progress) -> hub.ModelInfo:
    """One request gives the sizes and hashes of all files, however many shards there are."""
    api = hub.HfApi()
    return ask(
        name,
        lambda: api.model_info(name, revision=revision, files_metadata=True, timeout=ANSWER_SECONDS),
        progress,
    )


def _key(name: str) -> str:
    return f"manifest {constants.ENDPOINT} {name}"
