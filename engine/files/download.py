"""One file through `hf_hub_download`, with our progress, and stopped when that raises."""

import shutil
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, cast

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session
from humanfriendly import format_size

from peerd.engine.files.disk.freeing import make_room
from peerd.engine.files.disk.records import note_download
from peerd.engine.files.disk.tenancy import use
from peerd.engine.files.hub_cache import key_of, remove_abandoned_downloads
from peerd.engine.files.hub_requests import HubUnreachable, call_hub, no_room
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError

ATTEMPTS = 3  # from the start of a file, when huggingface_hub gives up part of the way through


class _Transfer:
    """What the downloading thread shares with the one that waits for it."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.done = self.total = 0
        self.rate_limited = self.abandoned = False
        self.began = False  # else the library found the contents in its cache

    def report(self, progress: OnProgress) -> None:
        label = "Rate limited by the Hub" if self.rate_limited else f"Downloading {self.file}"
        progress(label, self.done, self.total)

    def stop_if_abandoned(self) -> None:
        if self.abandoned:
            raise InterruptedError


_transfer: ContextVar[_Transfer] = ContextVar("transfer")


def download(name: str, revision: str, file: str, progress: OnProgress) -> Path:
    for _ in range(ATTEMPTS - 1):
        transfer = _Transfer(file)
        try:
            return _attempt(name, revision, transfer, progress)
        except HubUnreachable:
            if not transfer.done:
                raise
    return _attempt(name, revision, _Transfer(file), progress)


def _attempt(name: str, revision: str, transfer: _Transfer, progress: OnProgress) -> Path:
    def run() -> str:
        _transfer.set(transfer)
        if _keep_resumable not in (hooks := hub.get_session().event_hooks["response"]):
            hooks.append(_keep_resumable)
        remove_abandoned_downloads(name)
        return hub.hf_hub_download(name, transfer.file, revision=revision, tqdm_class=cast(Any, _Bar))

    try:
        path = Path(call_hub(run, lambda: transfer.report(progress), name, revision, transfer.file))
    except BaseException as error:
        transfer.abandoned = True
        if not isinstance(error, SetupError):  # It still runs, and no public call stops Xet from here.
            abort_xet_session()  # type: ignore[no-untyped-call]
        raise
    if transfer.began:
        use(key_of(path))
        note_download(name, revision, key_of(path), path)
    size = path.stat().st_size
    progress(f"Downloading {transfer.file}", size, size)
    return path


def _keep_resumable(response: httpx2.Response) -> None:
    """The library resumes only after a broken connection, and only at the signed link that it first got."""
    if (transfer := _transfer.get(None)) is None:
        return  # another user of the library in this process
    transfer.stop_if_abandoned()
    status = response.status_code
    transfer.rate_limited = status == 429
    if response.request.method == "HEAD":
        if constants.HUGGINGFACE_HEADER_X_LINKED_ETAG in response.headers:
            response.headers.pop("Location", None)  # Each try then asks the Hub for a fresh link.
    elif response.is_server_error:
        raise httpx2.ReadError(f"HTTP status {status}")


class _Bar:
    """The part of tqdm that huggingface_hub uses, over HTTP and over Xet."""

    def __init__(self, *, total: int | None, **options: object) -> None:
        self._transfer = _transfer.get()
        self._transfer.stop_if_abandoned()
        self.total = self._transfer.total = total or 0
        self._transfer.began = True
        make_room(self.total, self._transfer.file)
        if self.total > (free := shutil.disk_usage(constants.HF_HUB_CACHE).free):
            raise no_room(
                self._transfer.file, f"it needs {format_size(self.total)}, and {format_size(free)} is free"
            )

    def __enter__(self) -> Self:
        return self

    def update(self, count: int) -> None:
        self._transfer.done += count
        self._transfer.stop_if_abandoned()

    def _ignore(self, *arguments: object, **options: object) -> None:
        pass

    __exit__ = update_transfer = set_postfix_str = set_transfer_postfix_str = refresh = _ignore
