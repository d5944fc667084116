"""What stands between two layers of a connection."""

from typing import Protocol

# The library buffers a message of whatever length is announced. Noise's longest has this many bytes.
_MESSAGE_BYTES = 65535


class WrongKey(Exception):
    """The remote's first bytes make no sense under the swarm's key."""


class ByteLayer(Protocol):
    async def read(self, n: int | None = None) -> bytes: ...

    async def write(self, data: bytes) -> None: ...


class Buffered:
    """Serves the library's many small reads from a few large ones, so each layer deciphers in bulk."""

    def __init__(self, below: ByteLayer, greeting: bytes = b"") -> None:
        self._below = below
        self._buffer = bytearray()
        self._awaited = greeting
        self.write = below.write

    async def _fill(self) -> None:
        data = await self._below.read()
        if self._awaited:
            # Under another key, the library would take the noise for a length and wait for that much.
            if not self._awaited.startswith(data[: len(self._awaited)]):
                raise WrongKey
            self._awaited = self._awaited[len(data) :]
        self._buffer += data

    async def read(self, n: int) -> bytes:
        if n > _MESSAGE_BYTES:
            raise ValueError(f"a message of {n} bytes is too long")
        while len(self._buffer) < n:
            await self._fill()
        data = bytes(self._buffer[:n])
        del self._buffer[:n]
        return data

    async def close(self) -> None:
        """Called by yamux when reading ends. The socket is left to its owner."""
