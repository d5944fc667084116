"""Downloads one file into the Hub's usual cache, going on from where any earlier attempt stopped.

huggingface_hub's own download starts afresh in each process and checks no hash. This one keeps its layout
and takes its locks, so the two share files.
"""

import contextlib
import os
import queue
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
)
from humanfriendly import format_size

from peerd.engine import hub_requests
from peerd.engine.facts import file_hash, remember_hash
from peerd.engine.hub_requests import POLL_SECONDS, HubUnreachable, RateLimited, RateLimitWait
from peerd.protocol.engine import Progress
from peerd.protocol.errors import SetupError

FRUITLESS_ATTEMPTS = 5  # in a row; one that brings new bytes does not count
_CHUNKS_IN_FLIGHT = 64

Chunk = tuple[int, bytes]  # with its offset in the file


def is_sha256(tag: str | None) -> bool:
    """Only small files are kept in plain git, where the tag is another kind of hash."""
    return bool(re.fullmatch("[0-9a-f]{64}", tag or ""))


class Download:
    def __init__(self, name: str, file: str, metadata: hub.HfFileMetadata, progress: Progress) -> None:
        tag, commit = metadata.etag or "", metadata.commit_hash or ""
        if metadata.size is None or not all(re.fullmatch(r"\w[\w.=-]*", word) for word in (tag, commit)):
            raise hub_requests.unreachable(name, file, "the answer is not a Hub's")
        self._name, self._file, self._size, self._progress = name, file, metadata.size, progress
        self._url = hub.hf_hub_url(name, file, revision=commit)
        self._cache = Path(constants.HF_HUB_CACHE)
        folder = repo_folder_name(repo_id=name, repo_type="model")
        self._lock = self._cache / ".locks" / folder / f"{tag}.lock"
        self._blob = self._cache / folder / "blobs" / tag
        self._partial = self._blob.with_name(f"{tag}.incomplete")
        self._link = self._cache / folder / "snapshots" / commit / file

    def run(self) -> Path:
        with self._saving():
            for path in (self._lock, self._blob, self._link):
                path.parent.mkdir(parents=True, exist_ok=True)
        with self._turn():
            if not self._link.exists():
                if not self._blob.exists():
                    self._fetch_blob()
                self._publish()
        self._report(self._size)
        return self._link

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """While another process downloads the file, its progress is shown as ours."""
        with contextlib.ExitStack() as held:
            while True:
                with self._saving(), contextlib.suppress(TimeoutError):
                    held.enter_context(WeakFileLock(self._lock, timeout=POLL_SECONDS))
                    break
                self._report(max(map(_size_of, self._partials()), default=0))
            yield

    def _partials(self) -> list[Path]:
        return list(self._blob.parent.glob(f"{self._blob.name}*.incomplete"))

    def _fetch_blob(self) -> None:
        digest = self._blob.name if is_sha256(self._blob.name) else None
        with self._saving():
            # Other programs never return to their partial files. Ours is kept if it can be checked.
            for partial in self._partials():
                if partial != self._partial or not digest or _size_of(partial) > self._size:
                    partial.unlink()
        # What was kept may be what is damaged, so it earns a second try from the start.
        for _ in range(2 if self._partial.exists() else 1):
            self._complete_partial()
            if not digest or file_hash(self._partial, self._report_check) == digest:
                break
            self._partial.unlink()
        else:
            raise SetupError(
                f"{self._file} of {self._name} arrived damaged: it does not have the hash that the Hub gives "
                "it, and was deleted. Try again, and check any proxy on the way."
            )
        with self._saving():
            self._partial.replace(self._blob)
        if digest:
            remember_hash(self._blob, digest)

    def _complete_partial(self) -> None:
        with self._saving():
            needed, free = self._size - _size_of(self._partial), shutil.disk_usage(self._blob.parent).free
            if needed > free:
                raise self._no_room(f"it needs {format_size(needed)} more, and {format_size(free)} is free")
            output = self._partial.open("ab", buffering=0)
        with output:
            failures, furthest, rate_limit = 0, _size_of(self._partial), RateLimitWait(self._progress)
            while _size_of(self._partial) < self._size:
                try:
                    self._receive(output)
                except RateLimited as limit:
                    rate_limit.sit_out(limit)
                except HubUnreachable as error:
                    kept = _size_of(self._partial)
                    failures, furthest = (0, kept) if kept > furthest else (failures + 1, furthest)
                    if failures == FRUITLESS_ATTEMPTS:
                        raise HubUnreachable(f"{error} The download will go on where it stopped.") from error
                    seconds = hub_requests.FIRST_PAUSE_SECONDS * (2**failures - 1)
                    hub_requests.pause(seconds, lambda: self._report(_size_of(self._partial)))
            with self._saving():
                os.fsync(output.fileno())

    def _receive(self, output: BinaryIO) -> None:
        """One request. Only this thread writes, so the one that is left behind cannot touch the file."""
        done = first = _size_of(self._partial)
        chunks: queue.Queue[Chunk | None] = queue.Queue(_CHUNKS_IN_FLIGHT)
        abandoned = threading.Event()
        reading = hub_requests.start(lambda: self._read(first, chunks, abandoned))
        try:
            while True:
                self._report(done)
                try:
                    chunk = chunks.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                if chunk is None:
                    break
                # A server that ignores ranges sends again what we have.
                data = memoryview(chunk[1])[done - chunk[0] : self._size - chunk[0]]
                with self._saving():
                    while data:
                        written = output.write(data)
                        data, done = data[written:], done + written
        finally:
            abandoned.set()
        hub_requests.result(reading, self._name, self._file)
        if done < self._size:
            raise hub_requests.unreachable(self._name, self._file, "the file ended early")

    def _read(self, first: int, chunks: queue.Queue[Chunk | None], abandoned: threading.Event) -> None:
        def hand_over(chunk: Chunk | None) -> bool:
            while not abandoned.is_set():
                with contextlib.suppress(queue.Full):
                    chunks.put(chunk, timeout=POLL_SECONDS)
                    return True
            return False

        try:
            headers = build_hf_headers() | {"Accept-Encoding": "identity"}
            headers |= {"Range": f"bytes={first}-"} if first else {}
            # The Hub's own address each time, since those that it redirects to expire. They get no token.
            with hub.get_session().stream(
                "GET", self._url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as response:
                hf_raise_for_status(response)
                offset = first if response.status_code == 206 else 0
                for data in response.iter_bytes():
                    if offset >= self._size or not hand_over((offset, data)):
                        return
                    offset += len(data)
        finally:
            hand_over(None)

    def _publish(self) -> None:
        with self._saving():
            self._link.unlink(missing_ok=True)  # a link whose blob was deleted
            try:
                self._link.symlink_to(os.path.relpath(self._blob, self._link.parent))
            except OSError:  # a file system without links
                self._blob.replace(self._link)

    def _report(self, done: int) -> None:
        self._progress(f"Downloading {self._file}", done, self._size)

    def _report_check(self, _label: str, done: int, total: int) -> None:
        self._progress(f"Checking {self._file}", done, total)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._no_room(error.strerror or str(error)) from error

    def _no_room(self, reason: str) -> SetupError:
        return SetupError(
            f"Cannot save {self._file} ({format_size(self._size)}) in {self._cache}: {reason}. "
            "Make room on that disk and start again, or set HF_HOME to another folder."
        )


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
