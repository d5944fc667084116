"""A model on the Hugging Face Hub, pinned to one commit and kept in the Hub's usual cache."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from peerd.engine.files.disk.tenancy import use
from peerd.engine.files.download import download
from peerd.engine.files.hub_cache import cached, discard, is_intact, is_sha256, key_of, name_commit, tag_of
from peerd.engine.files.hub_requests import MAIN, QUESTION_RETRIES, HubUnreachable, describe, describe_file
from peerd.engine.files.memo import file_hash, recall, remember
from peerd.engine.files.notices import notices
from peerd.engine.files.sources import Folder, Source
from peerd.engine.files.weights import damaged
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest


def open_hub(
    name: str, revision: str | None, expected: Manifest | None, progress: OnProgress, config: str, use: str
) -> Source:
    """Without a `revision`, it is the swarm's, or else that of the main branch.

    Each `use` of a model reads other files, so it is remembered apart.
    """
    try:
        cached_config = cached(name, revision or MAIN, config)
    except errors.HFValidationError as error:
        raise SetupError(f"{name!r} is neither a folder nor a Hub name of the form owner/name.") from error
    snapshot = cached_config.parent if cached_config else None
    if expected and expected.name == name and expected.revision and revision in (None, expected.revision):
        model = HubModel(name, expected.revision, expected.all_files, expected.all_files)
        if not snapshot and not model.has(config):
            model.fetch(config, progress)
            with contextlib.suppress(SetupError):
                if describe(name, MAIN, progress, retries=0).sha == model.revision:
                    name_commit(name, MAIN, model.revision)
        return model
    source = _resolve(name, revision or MAIN, snapshot, expected, progress, use)
    if source.revision and config in source.files and not (snapshot and snapshot.name == source.revision):
        source.fetch(config, progress)
        name_commit(name, revision or MAIN, source.revision)
    return source


def _resolve(
    name: str, revision: str, snapshot: Path | None, expected: Manifest | None, progress: OnProgress, use: str
) -> Source:
    """Asks the Hub only about a revision that no earlier start has described."""
    key = f"{use}manifest {constants.ENDPOINT} {name}" + ("" if revision == MAIN else f" {revision}")
    known = recall(key, Manifest)
    remembered = (
        known and known.revision and HubModel(name, known.revision, known.all_files, known.all_files, key)
    )
    # Another commit in the Hub's cache means that the user has updated the model since.
    if remembered and (snapshot is None or snapshot.name == remembered.revision):
        return remembered
    try:
        info = describe(name, revision, progress, retries=1 if snapshot else QUESTION_RETRIES)
    except HubUnreachable:
        if remembered:
            return remembered
        if snapshot:
            return _Snapshot(snapshot, name, snapshot.name, expected)
        raise
    except SetupError:
        if snapshot and snapshot.name == revision:  # A commit never changes, and mirrors may not list it.
            return _Snapshot(snapshot, name, revision, expected)
        raise
    files = info.siblings or []
    hashes = {file.rfilename: file.lfs.sha256 for file in files if file.lfs and is_sha256(file.lfs.sha256)}
    return HubModel(name, info.sha or revision, [file.rfilename for file in files], hashes, key, info)


class _Snapshot(Folder):
    """What another program has cached, while the Hub does not describe it."""

    def fetch(self, file: str, progress: OnProgress) -> Path:
        if not is_intact(path := super().fetch(file, progress), None, progress):
            raise damaged(path, "is damaged, and the Hub cannot be reached")
        return path


class HubModel:
    def __init__(
        self,
        name: str,
        revision: str,
        files: Collection[str],
        hashes: Mapping[str, str],
        key: str | None = None,
        info: hub.ModelInfo | None = None,
    ) -> None:
        """It has no `key` to be remembered by if a swarm described it, whose word is not the Hub's."""
        self.name = name
        self.revision = revision
        self.files = frozenset(files)
        self._hashes = hashes
        self._key = key
        self._info = info

    @property
    def original(self) -> str | None:
        named = self._info.card_data.get("base_model") if self._info and self._info.card_data else None
        first = named[0] if isinstance(named, list) and named else named
        return first if isinstance(first, str) else None

    def remember(self, manifest: Manifest) -> None:
        """Lets the next start do without the network."""
        if self._key and recall(self._key, Manifest) != manifest:
            remember(self._key, manifest)

    def has(self, file: str) -> bool:
        return self._cached(file) is not None

    def fetch(self, file: str, progress: OnProgress) -> Path:
        """huggingface_hub checks no hash, neither of what arrives nor of what it has cached."""
        sha256 = self._hashes.get(file)
        path = self._cached(file) or download(self.name, self.revision, file, progress)
        use(key_of(path))
        if is_intact(path, sha256, progress):
            return path
        notices().warning("a file is damaged, so it is fetched again", file=str(path))
        try:
            discard(path)
        except OSError as error:
            raise damaged(path, f"is damaged, and cannot be replaced ({error.strerror})") from error
        try:
            path = download(self.name, self.revision, file, progress)
        except HubUnreachable as error:
            raise HubUnreachable(f"{path} was damaged, and is deleted. {error}") from error
        # A mirror's tag may only look like Git's hash, so the last word is a SHA-256's.
        if (sha256 or is_sha256(tag_of(path))) and not is_intact(path, sha256, progress):
            discard(path)
            raise SetupError(
                f"{file} of {self.name} arrived damaged: it does not have the hash that the Hub gives it, "
                "and was deleted. Try again, and check any proxy on the way."
            )
        return path

    def weights_hash(self, file: str, progress: OnProgress) -> str:
        if file in self._hashes:
            return self._hashes[file]
        if is_sha256(etag := describe_file(self.name, self.revision, file, progress).etag or ""):
            return etag
        return file_hash(self.fetch(file, progress), progress)

    def sizes(self, files: Collection[str], progress: OnProgress) -> dict[str, int]:
        sizes = {file: path.stat().st_size for file in files if (path := self._cached(file))}
        if missing := [file for file in files if file in self.files and file not in sizes]:
            with contextlib.suppress(HubUnreachable):
                info = self._info or describe(self.name, self.revision, progress, retries=1)
                listed = {file.rfilename: file.size for file in info.siblings or ()}
                for file in missing:
                    if (
                        size := listed.get(file)
                        or describe_file(self.name, self.revision, file, progress).size
                    ):
                        sizes[file] = size
        return sizes

    def _cached(self, file: str) -> Path | None:
        return cached(self.name, self.revision, file)
