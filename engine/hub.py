"""A model on the Hugging Face Hub, pinned to one revision and kept in the Hub's usual cache."""

import contextlib
import errno
import logging
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import logging as hub_logging
from huggingface_hub.utils.tqdm import tqdm

from peerd.engine.facts import recall, remember
from peerd.engine.sources import Folder, Source
from peerd.protocol.engine import Progress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Manifest

T = TypeVar("T")

ANSWER_SECONDS = 10.0  # for a question about a model or a file; a download may take any time
POLL_SECONDS = 0.1
ABANDON_SECONDS = 1.0  # for an abandoned download to remove its partial file


class HubUnreachable(SetupError):
    """The Hub gave no answer, so a cached copy is the best there is."""


def open_hub(name: str, expected: Manifest | None, progress: Progress) -> Source:
    """Asks the Hub only about a model that neither the swarm nor an earlier start has described."""
    hub_logging.set_verbosity(logging.ERROR)
    try:
        cached = hub.try_to_load_from_cache(name, "config.json")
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
        info = _ask(name, lambda: hub.HfApi().model_info(name, timeout=ANSWER_SECONDS), progress)
    except HubUnreachable:
        if remembered:
            return remembered
        if snapshot:
            return Folder(snapshot, name, snapshot.name, expected)
        raise
    return HubModel(name, info.sha or "main", [file.rfilename for file in info.siblings or ()], {})


def remember_manifest(manifest: Manifest) -> None:
    """Lets the next start do without the network."""
    if recall(_key(manifest.name), Manifest) != manifest:
        remember(_key(manifest.name), manifest)


class HubModel:
    def __init__(self, name: str, revision: str, files: Collection[str], hashes: Mapping[str, str]) -> None:
        self.name = name
        self.revision = revision
        self.files = frozenset(files)
        self._hashes = hashes

    def fetch(self, file: str, progress: Progress) -> Path:
        cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else self._download(file, progress)

    def weights_hash(self, file: str, progress: Progress) -> str:
        if file in self._hashes:
            return self._hashes[file]
        etag = self._metadata(file, progress).etag or ""
        if re.fullmatch("[0-9a-f]{64}", etag):
            return etag
        # Only small files are kept in plain git, where the tag is another kind of hash.
        path = self.fetch(file, progress)
        return Folder(path.parent, self.name, self.revision, None).weights_hash(file, progress)

    def _metadata(self, file: str, progress: Progress) -> hub.HfFileMetadata:
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        return _ask(self.name, lambda: hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS), progress, file)

    def _download(self, file: str, progress: Progress) -> Path:
        # The download's own first question obeys HF_HUB_ETAG_TIMEOUT, however large, so ask ours first.
        metadata = self._metadata(file, progress)
        label, size = f"Downloading {file}", metadata.size or 0
        abandoned = threading.Event()
        received = 0

        class Counter(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> None:
                nonlocal received
                if abandoned.is_set():
                    raise InterruptedError
                self.n += n or 0
                received = max(received, int(self.n))

        download = _start(
            lambda: hub.hf_hub_download(self.name, file, revision=self.revision, tqdm_class=Counter)
        )
        try:
            while not download.done():
                progress(label, min(size, received or self._partial_bytes(metadata.etag)), size)
                wait([download], POLL_SECONDS)
        finally:
            abandoned.set()
            wait([download], ABANDON_SECONDS)
        path = Path(_result(download, self.name, file))
        progress(label, size, size)
        return path

    def _partial_bytes(self, etag: str | None) -> int:
        """How far another peer on this machine has come, while we wait for its download of the same file."""
        blobs = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}", "blobs")
        with contextlib.suppress(OSError, ValueError):
            parts = [part.stat() for part in blobs.glob(f"{etag}*.incomplete")]
            return max(parts, key=lambda part: part.st_mtime).st_size
        return 0


def _key(name: str) -> str:
    return f"manifest {constants.ENDPOINT} {name}"


def _start(call: Callable[[], T]) -> Future[T]:
    """Runs on a thread that can be left behind, since a blocked socket or name lookup cannot be stopped."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    return future


def _ask(name: str, call: Callable[[], T], progress: Progress, file: str = "its files") -> T:
    deadline = time.monotonic() + ANSWER_SECONDS
    answer = _start(call)
    while wait([answer], POLL_SECONDS).not_done:
        progress(f"Looking up {name}", 0, 0)
        if time.monotonic() > deadline:
            raise _unreachable(name, file, f"no answer in {ANSWER_SECONDS:g} s")
    return _result(answer, name, file)


def _result(future: Future[T], name: str, file: str) -> T:
    try:
        return future.result()
    except errors.GatedRepoError as error:
        raise SetupError(
            f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise SetupError(
            f"The Hub lacks {file} for this revision of {name}. Give a folder that holds the model instead."
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise _unreachable(name, file, f"HTTP status {status}") from error
        raise SetupError(
            f"{name} is not a folder, and the Hub offers no such model (HTTP status {status}). "
            "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # The Hub's transports share no base class for their errors.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise SetupError(
                f"Cannot save {file} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Make room there, or set HF_HOME to another folder."
            ) from error
        raise _unreachable(name, file, str(error).partition("\n")[0] or type(error).__name__) from error


def _unreachable(name: str, file: str, reason: str) -> HubUnreachable:
    return HubUnreachable(
        f"{name} needs {file} from {constants.ENDPOINT}, which cannot be reached ({reason}). "
        "Check the connection and try again, or give a folder that holds the model."
    )
