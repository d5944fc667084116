"""Ranges of a file on the Hub, through huggingface_hub's session, which can itself fetch only whole files."""

import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, utils

from peerd.engine.files.hub_cache import is_sha256
from peerd.engine.files.hub_requests import explained
from peerd.protocol.errors import SetupError

FRUITLESS_TRIES = 5
PAUSE_SECONDS = 1.0


class NoRanges(SetupError):
    """A mirror or proxy sends the whole file, whatever is asked."""


class RemoteFile(NamedTuple):
    repository: str
    commit: str
    path: str
    sha256: str
    size: int

    def __str__(self) -> str:
        return f"{self.path} of {self.repository}"

    def stream(self, start: int, end: int, *, may_skip: bool = False) -> Generator[bytes, None, None]:
        """Exactly those bytes, resumed where a connection breaks. An empty chunk marks each new try.

        With `may_skip`, a server that ignores ranges is read up to them.
        """
        with explained(self.repository, self.commit, self.path):
            fruitless = 0
            while start < end:
                try:
                    for chunk in self._request(start, end, may_skip):
                        start, fruitless = start + len(chunk), 0
                        yield chunk
                except httpx2.TransportError:
                    if (fruitless := fruitless + 1) == FRUITLESS_TRIES:
                        raise
                    time.sleep(PAUSE_SECONDS)
                    yield b""

    def _request(self, start: int, end: int, may_skip: bool) -> Iterator[bytes]:
        """Each goes by way of the Hub, so its link to the storage is fresh."""
        wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with utils.http_stream_backoff(  # type: ignore[attr-defined]
            "GET",
            hub.hf_hub_url(self.repository, self.path, revision=self.commit),
            headers=utils.build_hf_headers() | wanted,  # type: ignore[attr-defined]
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),  # It would close the session under the other threads.
        ) as response:
            utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
            at = self._first_byte(response, start, end)
            if at < start and not may_skip:
                raise NoRanges(f"{constants.ENDPOINT} does not serve parts of files.")
            for chunk in response.iter_bytes():
                if part := chunk[max(start - at, 0) : end - at]:
                    yield part
                if (at := at + len(chunk)) >= end and response.status_code != 206:
                    return
            if at < end:
                raise httpx2.ReadError("the answer ended early")

    def _first_byte(self, response: httpx2.Response, start: int, end: int) -> int:
        """Refuses an answer that is not from this very file. The storage's tag is another kind of hash."""
        own = [*response.history, response][0].headers
        tag = own.get(constants.HUGGINGFACE_HEADER_X_LINKED_ETAG, own.get("ETag", ""))
        tag = tag.removeprefix("W/").strip('"')
        if ranged := response.status_code == 206:
            sound = response.headers.get("Content-Range") == f"bytes {start}-{end - 1}/{self.size}"
            sound &= response.headers.get("Content-Length", str(end - start)) == str(end - start)
        else:
            sound = response.headers.get("Content-Length", str(self.size)) == str(self.size)
        if not sound or (is_sha256(tag) and tag != self.sha256):
            raise SetupError(
                f"{constants.ENDPOINT} answered with {'another file' if sound else 'other bytes'} than was "
                f"asked for, {self}. Try again, and check any mirror or proxy on the way."
            )
        return start if ranged else 0
