"""A pipe: one authenticated connection, which carries one stream and ends with it."""

import contextlib
from collections.abc import Sequence
from typing import cast

import trio
from libp2p.stream_muxer.yamux.yamux import YamuxStream

from peerd.network.p2p import handshake
from peerd.network.p2p.muxer import DirectStream, Muxer
from peerd.network.transport import PipeBroken
from peerd.protocol import limits

# How long a closed connection waits for a remote that takes nothing, when the whole transport is stopping.
_HURRIED_SECONDS = 0.05
# The same wait in all, for a remote that keeps taking a little.
_LINGER_SECONDS = 10.0


class YamuxPipe:
    def __init__(self, secured: handshake.Secured) -> None:
        self.remote_id = secured.remote
        self.remote = secured.remote.to_base58()
        self.wire = secured.wire
        self.key = secured.key
        self._round_trip_seconds = secured.round_trip_seconds
        self._muxer = Muxer(secured)
        self._stream: DirectStream | None = None
        self._stream_chosen = trio.Event()
        self._open = trio.CancelScope()
        self._patience_seconds = limits.DIAL_SECONDS

    async def run(self) -> None:
        """Moves bytes until either side ends the connection. Only `close` stops it."""
        with trio.CancelScope(shield=True):
            try:
                with self._open:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self.wire.keep_flushing)
                        nursery.start_soon(self._refuse_further_streams)
                        await self._muxer.handle_incoming()
                        nursery.cancel_scope.cancel()
                if self._open.cancel_called:
                    with trio.move_on_after(_LINGER_SECONDS):
                        await self.wire.linger(lambda: self._patience_seconds)
            finally:
                self.wire.abort()
                self._muxer.new_stream_send_channel.close()
                if self._stream:
                    self._stream.end("the other side closed the connection", keep_unread=True)

    async def _refuse_further_streams(self) -> None:
        await self._stream_chosen.wait()
        async for stream in self._muxer.new_stream_receive_channel:
            await self._muxer.refuse(stream)

    async def open_stream(self, protocol: str) -> None:
        self._stream_chosen.set()
        await handshake.propose(self._attach(await self._muxer.open_stream()), [protocol])

    async def accept_stream(self, protocols: Sequence[str]) -> str:
        """Takes the first stream that asks for one of `protocols`. Other libp2p hosts try `identify` too."""
        while True:
            stream = cast(YamuxStream, await self._muxer.accept_stream())
            with contextlib.suppress(PipeBroken):
                protocol = await handshake.choose(self._attach(stream), protocols)
                self._stream_chosen.set()
                return protocol
            await self._muxer.refuse(stream)

    def _attach(self, stream: YamuxStream) -> DirectStream:
        if not self.wire.writable:
            raise EOFError
        self._stream = DirectStream(stream, self._muxer)
        return self._stream

    async def send(self, data: bytes) -> None:
        assert self._stream
        await self._stream.write(data)

    async def receive(self) -> bytes:
        assert self._stream
        return await self._stream.read()

    async def read(self, n: int | None = None) -> bytes:
        """At most `n` bytes, for the library's parsers."""
        assert self._stream
        return await self._stream.read(n)

    def close(self) -> None:
        self._open.cancel()
        self.wire.discard_backlog()
        if self._stream:
            self._stream.end("the connection was closed on this side", keep_unread=False)

    def close_in_a_hurry(self) -> None:
        hurried = _HURRIED_SECONDS + 2 * self._round_trip_seconds
        self._patience_seconds = min(self._patience_seconds, hurried)
        self.close()
