"""A pipe: one authenticated connection, which carries one stream and ends with it."""

import abc
from collections.abc import Sequence

import trio

from peerd.network.p2p.handshake import Secured
from peerd.protocol import limits

THEY_CLOSED = "the other side closed the connection"
# How long a closed connection waits for a remote that takes nothing, when the whole transport is stopping.
_HURRIED_SECONDS = 0.05
# The same wait in all, for a remote that keeps taking a little.
_LINGER_SECONDS = 10.0


class SecuredPipe(abc.ABC):
    """A `Pipe`'s life, whichever way its bytes travel."""

    def __init__(self, secured: Secured) -> None:
        self.remote_id = secured.remote
        self.remote = secured.remote.to_base58()
        self.wire = secured.wire
        self.key = secured.key
        self._round_trip_seconds = secured.round_trip_seconds
        self._open = trio.CancelScope()
        self._patience_seconds = limits.DIAL_SECONDS

    async def run(self) -> None:
        """Moves bytes until either side ends the connection. Only `close` stops it."""
        with trio.CancelScope(shield=True):
            try:
                with self._open:
                    await self._move_bytes()
                if self._open.cancel_called:
                    with trio.move_on_after(_LINGER_SECONDS):
                        await self.wire.linger(lambda: self._patience_seconds)
            finally:
                self.wire.abort()
                self._end(THEY_CLOSED, keep_unread=True)

    def close(self) -> None:
        self._open.cancel()
        self.wire.discard_backlog()
        self._end("the connection was closed on this side", keep_unread=False)

    def close_in_a_hurry(self) -> None:
        hurried = _HURRIED_SECONDS + 2 * self._round_trip_seconds
        self._patience_seconds = min(self._patience_seconds, hurried)
        self.close()

    async def send(self, data: bytes) -> None:
        await trio.lowlevel.checkpoint()
        self.start_sending(data)
        await self.finish_sending()

    @abc.abstractmethod
    def start_sending(self, data: bytes) -> bool: ...

    @abc.abstractmethod
    async def finish_sending(self) -> None: ...

    @abc.abstractmethod
    async def receive(self) -> bytes: ...

    @abc.abstractmethod
    async def read(self, n: int | None = None) -> bytes:
        """At most `n` bytes, for the library's parsers."""

    @abc.abstractmethod
    async def open_stream(self, protocol: str) -> None: ...

    @abc.abstractmethod
    async def accept_stream(self, protocols: Sequence[str]) -> str: ...

    @abc.abstractmethod
    async def _move_bytes(self) -> None:
        """Returns when the connection has ended."""

    @abc.abstractmethod
    def _end(self, reason: str, *, keep_unread: bool) -> None:
        """Wakes the reader and the sender. The first reason stands."""
