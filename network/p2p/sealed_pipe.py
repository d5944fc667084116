"""A pipe that leaves libp2p's layers once they have made it, for records straight on the socket.

Its owner reads the socket itself, so no task stands between, and TCP alone holds a sender back.
"""

from collections.abc import Sequence

import trio
from cryptography.exceptions import InvalidTag

from peerd.network.p2p.handshake import PIPE_PROTOCOL, Secured
from peerd.network.p2p.pipe import THEY_CLOSED, SecuredPipe
from peerd.network.p2p.records import Ciphers
from peerd.network.transport import PipeBroken


class SealedPipe(SecuredPipe):
    def __init__(self, secured: Secured, ciphers: Ciphers) -> None:
        super().__init__(secured)
        self._sealer, self._opener = ciphers
        self._unread = b""
        self._ending: str | None = None

    async def open_stream(self, protocol: str) -> None:
        """Agreeing on records was agreeing on the pipe's protocol."""

    async def accept_stream(self, protocols: Sequence[str]) -> str:
        return PIPE_PROTOCOL

    def start_sending(self, data: bytes) -> bool:
        return self.wire.writable and self.wire.write_now(self._sealer.seal(data))

    async def finish_sending(self) -> None:
        await self.wire.drain()
        if not self.wire.writable:
            raise PipeBroken(self._ending or THEY_CLOSED)

    async def receive(self) -> bytes:
        if self._unread or self._ending:
            await trio.lowlevel.checkpoint()
        data, self._unread = self._unread, b""
        while not (data or self._ending):
            try:
                data = self._opener.open(await self.wire.receive())
            except InvalidTag:
                self._break("its bytes were changed on the way")
            except (EOFError, OSError, ValueError, trio.ClosedResourceError):  # `ValueError`: it is aborted
                self._break(THEY_CLOSED)
        if not data:
            raise PipeBroken(self._ending)
        return data

    async def read(self, n: int | None = None) -> bytes:
        data = await self.receive()
        self._unread = data[n:] if n else b""
        return data[:n]

    async def _move_bytes(self) -> None:
        await self.wire.keep_flushing()
        await self.wire.until_aborted()  # what the remote sent before it left may still be unread

    def _break(self, reason: str) -> None:
        if not self._ending:
            self._ending = reason
            self.wire.abort()

    def _end(self, reason: str, *, keep_unread: bool) -> None:
        if not keep_unread:
            self._unread = b""
        if not self._ending:
            self._ending = reason
            self.wire.interrupt()
