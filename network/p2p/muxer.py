"""The library's yamux, without its locks and timers, and a direct way to a stream's bytes.

Its locks, tiny reads and a window update for each read would dominate a message's cost. Its sender polls an
empty window and fails after 5 s, its receiver does not enforce the window, and a local reset wakes no reader.
"""

import struct
from typing import Any, cast

import trio
from libp2p.stream_muxer.yamux import yamux

from peerd.network.p2p.handshake import Secured
from peerd.network.p2p.tcp import Signal
from peerd.network.transport import PipeBroken

# What a remote may send ahead of our reading: four prompt chunks.
WINDOW_BYTES = 2 * 1024 * 1024
_CREDIT_BATCH_BYTES = yamux.DEFAULT_WINDOW_SIZE // 2
# A frame with its header and tag fills one Noise message.
_FRAME_BYTES = 65535 - 16 - yamux.HEADER_SIZE
_HEADER = struct.Struct(yamux.YAMUX_HEADER_FORMAT)


class _NoLock:
    """Writes never wait, so nothing that yamux does under a lock can be interleaved."""

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *exception: object) -> None:
        pass


class _WindowWatch(_NoLock, Signal):
    """yamux takes a stream's window lock to add credit, which is the moment to wake a sender."""

    async def __aexit__(self, *exception: object) -> None:
        self.set()


class Muxer(yamux.Yamux):
    def __init__(self, secured: Secured) -> None:
        super().__init__(cast(Any, secured.channel), secured.remote, secured.dialled)
        self.streams_lock = cast(Any, _NoLock())
        self.wire = secured.wire
        self._channel = secured.channel

    async def refuse(self, stream: yamux.YamuxStream) -> None:
        # The library keeps a reset stream for as long as it has unread bytes.
        self.stream_buffers.get(stream.stream_id, bytearray()).clear()
        await stream.reset()

    async def _write_frame(self, data: bytes) -> None:
        await self._channel.write(data)

    async def _read_data_body(self, length: int) -> bytes:
        """Unlike the library's, holds the remote to its window and has no time limit."""
        try:
            if length + sum(map(len, self.stream_buffers.values())) > WINDOW_BYTES:
                raise ValueError("the remote sent more than its window")
            body = b""
            while len(body) < length:
                body += await self._channel.read(min(length - len(body), _FRAME_BYTES))
        except Exception:
            # The library would go on, and read the rest of the body as headers.
            self.event_shutting_down.set()
            raise
        return body


class DirectStream:
    """One yamux stream. The library's own `read` and `write` poll, time out and drop unread bytes."""

    def __init__(self, stream: yamux.YamuxStream, muxer: Muxer) -> None:
        self._stream = stream
        self._muxer = muxer
        # yamux forgets the buffer when the connection ends. This reference keeps its last bytes.
        self._unread = muxer.stream_buffers.get(stream.stream_id, bytearray())
        self._arrived = Signal()
        self._window_opened = _WindowWatch()
        if stream.stream_id in muxer.stream_events:
            muxer.stream_events[stream.stream_id] = cast(Any, self._arrived)
        stream.window_lock = cast(Any, self._window_opened)
        self._credit_owed = WINDOW_BYTES - yamux.DEFAULT_WINDOW_SIZE
        self._ending: str | None = None

    async def read(self, n: int | None = None) -> bytes:
        if self._unread or self._ending:
            await trio.lowlevel.checkpoint()
        while not self._unread:
            if self._ending or self._stream.recv_closed or self._stream.closed:
                raise self._broken()
            await self._arrived.wait()
        data = bytes(self._unread if n is None else self._unread[:n])
        del self._unread[: len(data)]
        self._credit_owed += len(data)
        if self._credit_owed >= _CREDIT_BATCH_BYTES and not self._ending:
            credit, self._credit_owed = self._credit_owed, 0
            self._stream.recv_window += credit
            await self._stream.send_window_update(credit)
        return data

    async def write(self, data: bytes) -> None:
        stream, wire = self._stream, self._muxer.wire
        await trio.lowlevel.checkpoint_if_cancelled()
        sent = 0
        while True:
            if self._ending or stream.closed or not wire.writable:
                raise self._broken()
            if sent == len(data):
                break
            size = min(len(data) - sent, stream.send_window, _FRAME_BYTES)
            if size == 0:
                await self._window_opened.wait()
                continue
            stream.send_window -= size
            header = _HEADER.pack(0, yamux.TYPE_DATA, 0, stream.stream_id, size)
            await self._muxer._write_frame(header + data[sent : sent + size])
            sent += size
            await wire.drain()
        await trio.lowlevel.cancel_shielded_checkpoint()

    def end(self, reason: str, *, keep_unread: bool) -> None:
        self._ending = self._ending or reason
        if not keep_unread:
            self._unread.clear()
        self._arrived.set()
        self._window_opened.set()

    def _broken(self) -> PipeBroken:
        return PipeBroken(self._ending or "the other side closed the connection")
