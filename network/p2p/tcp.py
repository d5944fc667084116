"""A TCP connection as libp2p's layers want it, with writes that never wait.

A write that cannot be interrupted cannot leave half a frame or a skipped nonce behind, so the layers above
need neither locks nor shields. Senders get their back-pressure from `drain`.

The library also takes a nonce that arrives in pieces for an error, and spends 0.2 s on each closing.
"""

import contextlib
import fcntl
import math
import os
import socket
import sys
import termios
from collections.abc import Callable

import trio

from peerd.network.p2p.interfaces import plain_host

# Below the size at which malloc maps fresh pages for every call.
_RECEIVE_BYTES = 96 * 1024
# Senders drain after each frame, so only a remote that asks for replies and reads none gets this far.
_BACKLOG_BYTES = 1024 * 1024
_LINGER_POLL_SECONDS = 0.01


class Signal:
    """Wakes whoever waits now. Waiters check their own condition in a loop."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    def set(self) -> None:
        if self._waiters:
            self._waiters.unpark_all()

    async def wait(self) -> None:
        await self._waiters.park()


class Wire:
    def __init__(self, sock: socket.socket, silence_seconds: float) -> None:
        sock.setblocking(False)
        with contextlib.suppress(OSError):  # macOS refuses this on a connection that was already reset.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._backlog = bytearray()
        self._backlog_changed = Signal()
        self.writable = True
        self.connected = False
        self.fell_silent = False
        self._silence_seconds = silence_seconds
        self._silence = trio.CancelScope()

    def stop_judging_silence(self) -> None:
        """Also frees a read that is already waiting."""
        self._silence_seconds = self._silence.deadline = math.inf

    async def connect(self, target: tuple[object, ...]) -> None:
        with contextlib.suppress(BlockingIOError):
            self._socket.connect(target)
        with trio.fail_after(self._silence_seconds):
            await trio.lowlevel.wait_writable(self._socket.fileno())
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        self.connected = True

    @property
    def local_host(self) -> str:
        return plain_host(self._socket.getsockname()[0])

    async def read(self, n: int | None = None) -> bytes:
        """Exactly `n` bytes, because the library takes a nonce that comes in pieces for an error."""
        if n is None:
            return await self.receive()
        data = b""
        while len(data) < n:
            data += await self.receive(n - len(data))
        return data

    def skip_unread(self) -> None:
        """Closing over unread bytes sends a reset, which may cost the remote our last ones."""
        with contextlib.suppress(OSError):
            self._socket.recv(_RECEIVE_BYTES)

    async def starts_with(self, prefix: bytes) -> bool:
        """Reads nothing."""
        while True:
            await self._wait_readable_or_give_up()
            with contextlib.suppress(BlockingIOError):
                seen = self._socket.recv(len(prefix), socket.MSG_PEEK)
                if seen in (b"", prefix) or not prefix.startswith(seen):
                    return seen == prefix
            await trio.sleep(_LINGER_POLL_SECONDS)

    def duplicate(self) -> socket.socket:
        """It outlives this one."""
        return self._socket.dup()

    async def receive(self, most: int = _RECEIVE_BYTES) -> bytes:
        while True:
            if self._silence_seconds == math.inf:
                await trio.lowlevel.wait_readable(self._socket.fileno())
            else:
                await self._wait_readable_or_give_up()
            try:
                data = self._socket.recv(most)
            except BlockingIOError:
                continue
            if not data:
                raise EOFError
            return data

    async def _wait_readable_or_give_up(self) -> None:
        self._silence = trio.move_on_at(trio.current_time() + self._silence_seconds)
        with self._silence:
            await trio.lowlevel.wait_readable(self._socket.fileno())
            return
        self.fell_silent = True
        raise TimeoutError

    async def write(self, data: bytes) -> None:
        self.write_now(data)

    def write_now(self, data: bytes) -> bool:
        """Whether the kernel took it all."""
        if not self._backlog:
            data = data[self._send_some(data) :]
        if data:
            if len(self._backlog) > _BACKLOG_BYTES:
                self.abort()
            else:
                self._backlog += data
                self._backlog_changed.set()
        return self.writable and not data

    def _send_some(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            # Not raised, since what the remote sent before it left is still there to be read.
            self.writable = False
            return len(data)

    async def drain(self) -> None:
        """Waits until the kernel has all that was written. Needs `keep_flushing` to be running."""
        while self._backlog:
            await self._backlog_changed.wait()

    async def keep_flushing(self) -> None:
        with contextlib.suppress(trio.ClosedResourceError):
            while self.writable:
                if self._backlog:
                    await trio.lowlevel.wait_writable(self._socket.fileno())
                    del self._backlog[: self._send_some(self._backlog)]
                    self._backlog_changed.set()
                else:
                    await self._backlog_changed.wait()

    async def until_aborted(self) -> None:
        while self._socket.fileno() != -1:
            await self._backlog_changed.wait()

    def discard_backlog(self) -> None:
        self.writable = False
        self._backlog.clear()
        self._backlog_changed.set()

    async def linger(self, patience: Callable[[], float]) -> None:
        """Waits for the remote to hang up too, until it has taken nothing for `patience()` seconds.

        Closing at once would answer its next byte with a reset, which discards what is still on its way.
        """
        with contextlib.suppress(OSError, EOFError, ValueError, trio.ClosedResourceError):
            self._socket.shutdown(socket.SHUT_WR)
            queued, progressed = self._unacknowledged(), trio.current_time()
            while trio.current_time() - progressed < patience():
                with trio.move_on_after(_LINGER_POLL_SECONDS):
                    await self.read()
                if (left := self._unacknowledged()) < queued:
                    queued, progressed = left, trio.current_time()

    def _unacknowledged(self) -> int:
        if sys.platform == "darwin":
            return self._socket.getsockopt(socket.SOL_SOCKET, 0x1024)  # SO_NWRITE
        else:
            return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)

    def interrupt(self) -> None:
        """Whoever waits on the socket gets `trio.ClosedResourceError`."""
        if self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket.fileno())

    def abort(self) -> None:
        self.discard_backlog()
        self.interrupt()
        self._socket.close()
