"""A pipe through all of libp2p's layers: for Kademlia, older releases and other hosts."""

import contextlib
from collections.abc import Sequence
from typing import cast

import trio
from libp2p.stream_muxer.yamux.yamux import YamuxStream

from peerd.network.p2p import handshake
from peerd.network.p2p.muxer import DirectStream, Muxer
from peerd.network.p2p.pipe import SecuredPipe
from peerd.network.transport import PipeBroken


class YamuxPipe(SecuredPipe):
    def __init__(self, secured: handshake.Secured) -> None:
        super().__init__(secured)
        self._muxer = Muxer(secured)
        self._stream: DirectStream | None = None
        self._stream_chosen = trio.Event()
        self._unsent = b""

    async def _move_bytes(self) -> None:
        with self._muxer.new_stream_send_channel:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.wire.keep_flushing)
                nursery.start_soon(self._refuse_further_streams)
                await self._muxer.handle_incoming()
                nursery.cancel_scope.cancel()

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

    def start_sending(self, data: bytes) -> bool:
        self._unsent = data
        return False

    async def finish_sending(self) -> None:
        assert self._stream
        data, self._unsent = self._unsent, b""
        await self._stream.write(data)

    async def receive(self) -> bytes:
        return await self.read()

    async def read(self, n: int | None = None) -> bytes:
        assert self._stream
        return await self._stream.read(n)

    def _end(self, reason: str, *, keep_unread: bool) -> None:
        if self._stream:
            self._stream.end(reason, keep_unread=keep_unread)
