"""One connection to one peer: a reader that never blocks, a writer of its own, and heartbeats."""

from collections.abc import Awaitable, Callable

import trio

from peerd.network.multiplex import Accept, LinkTable
from peerd.network.outbox import Outbox
from peerd.network.transport import Pipe, PipeBroken
from peerd.protocol import limits, version
from peerd.protocol.lifetime import next_beat
from peerd.protocol.membership.keys import OUTDATED, REMOVED
from peerd.protocol.waiting import ParkingSpace
from peerd.protocol.wire.frames import Frame, FrameReader, Greeting, Kind, Malformed
from peerd.protocol.wire.keyring import Keyring

_OBJECTIONS = {text.encode(): text for text in (OUTDATED, REMOVED)}


class Connection:
    def __init__(self, remote: str, accept: Accept, keyring: Keyring, *, dialled: bool) -> None:
        self.outbox = Outbox(self._note_queued)
        self.table = LinkTable(remote, self.outbox, accept, dialled=dialled)
        self.failure: str | None = None
        self.greeted = False
        self.retiring = False  # this side has promised to open no more links
        self.dialled = dialled
        self._keyring = keyring
        self._key: bytes | None = None  # under which it was made
        self._unwelcome = False  # the other side takes no new links on it
        self._shut_out = trio.Event()
        self._scope = trio.CancelScope()
        self._writing = False
        self._writer = ParkingSpace()
        self._flushers = trio.lowlevel.ParkingLot()
        self._idle_ticker = ParkingSpace()
        self._pipe: Pipe | None = None
        self._silent_ticks = 0
        self._idle_ticks = 0

    @property
    def takes_links(self) -> bool:
        """One that came in and has not greeted may be a probe, which is closed at once."""
        ending = self.failure or self.retiring or self.table.objection
        outdated = self._unwelcome and self._key != self._keyring.key
        return not (ending or outdated) and (self.greeted or self.dialled)

    def follow_keys(self) -> None:
        """Shuts the other side out if it is no longer a member. A client leaves that to its entries."""
        keys = self._keyring.keys
        if self._key and keys.history.changes and (objection := keys.objection(self.table.remote, self._key)):
            self.table.shut_out(objection, finish=objection == OUTDATED)
            self._shut_out.set()

    async def run(self, connect: Callable[[], Awaitable[Pipe]]) -> None:
        """Returns when the connection has failed and its links have been told."""
        try:
            with self._scope:
                pipe = await connect()
                self._pipe, self._key = pipe, pipe.key
                try:
                    self.follow_keys()
                    if self.dialled and self.table.objection:  # what waits was meant for a member
                        raise PipeBroken(self.table.objection)
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._tick)
                        nursery.start_soon(self._see_off)
                        # Sent before reading, so that a peer whom we refuse still learns our version.
                        await pipe.send(Greeting().frame().encode())
                        nursery.start_soon(self._write, pipe)
                        await self._read(pipe)
                finally:
                    pipe.close()
        except* (PipeBroken, Malformed) as errors:
            self.fail(str(errors.exceptions[0]))
        finally:
            self.fail("this peer is stopping")

    def fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            self._scope.cancel()
            self._flushers.unpark_all()
            self.table.lose_all(reason)
            self.outbox.clear()

    async def flush(self) -> None:
        while self._pipe and (self._writing or self.outbox.unsent_bytes) and self.failure is None:
            await self._flushers.park()

    def _note_queued(self, alone: bool) -> None:
        self._notice_links()
        if not (alone and self._writer.task and self._pipe and self._write_now(self._pipe)):
            self._writer.unpark()
        if self.outbox.unsent_bytes > limits.UNSENT_BYTES:
            self.fail(f"it has not read the last {limits.UNSENT_BYTES:,} bytes sent to it")

    async def _write(self, pipe: Pipe) -> None:
        while True:
            while self._writing or not self._write_now(pipe):
                await pipe.finish_sending()
                self._writing = False
            if self._flushers:
                self._flushers.unpark_all()
            await self._writer.park()

    def _write_now(self, pipe: Pipe) -> bool:
        """False if the writer must take over and wait."""
        while data := self.outbox.take():
            if not pipe.start_sending(data):
                self._writing = True
                return False
        return True

    async def _read(self, pipe: Pipe) -> None:
        reader = FrameReader()
        while True:
            data = await pipe.receive()
            self._silent_ticks = 0
            for frame in reader.feed(data):
                if self.failure is not None:
                    return
                self._handle(frame)
                self._notice_links()

    def _handle(self, frame: Frame) -> None:
        if not self.greeted:
            self.outbox.gives_credit = Greeting().check(frame).wire >= version.CREDIT_WIRE
            self.greeted = True
            self._writer.unpark()
        elif frame.kind == Kind.MESSAGE:
            self.table.handle(frame)
        elif frame.kind == Kind.CREDIT:
            self.outbox.window.credit(trio.current_time())
            if self.outbox.unsent_bytes or self._flushers:
                self._writer.unpark()
        elif frame.kind == Kind.PIECE:
            self.outbox.put(Frame(Kind.CREDIT))
            self.table.handle(frame)
        elif frame.kind == Kind.STAY:
            self.retiring = False
        elif frame.kind == Kind.CLOSE and frame.payload in _OBJECTIONS:
            self._hear_objection(_OBJECTIONS[frame.payload])
            self.table.handle(frame)
        elif frame.kind != Kind.RETIRE:
            self.table.handle(frame)
        elif self.table.links:
            self.outbox.put(Frame(Kind.STAY))
        elif self.retiring:
            self.fail("the connection was idle")
        else:
            self._retire()

    def _hear_objection(self, objection: str) -> None:
        """One to a key that we no longer use says nothing about us."""
        self._unwelcome = True
        if not self.table.objection and (objection == REMOVED or self._key == self._keyring.key):
            self._keyring.objection = objection

    async def _see_off(self) -> None:
        """Leaves one who is shut out the time to hear why."""
        await self._shut_out.wait()
        while self.failure is None:
            await trio.sleep(limits.DIAL_SECONDS)
            if not (self.table.links or self.outbox.unsent_bytes):
                self.fail("it is not a member")

    def _retire(self) -> None:
        """It closes only once both sides have promised, so that no new link is on its way."""
        self.retiring = True
        self.outbox.put(Frame(Kind.RETIRE))

    def _notice_links(self) -> None:
        if self.table.links:
            self._idle_ticks = 0
            self._idle_ticker.unpark()

    async def _tick(self) -> None:
        """Counts silence in ticks rather than seconds, so that our own pause blames nobody."""
        while True:
            with trio.move_on_after(limits.IDLE_TICK_SECONDS) as idle:
                if not self.table.links:
                    await self._idle_ticker.park()
                    self._silent_ticks = 0  # the other side had no reason to beat quickly until now
            if not idle.cancelled_caught:
                await next_beat(limits.TICK_SECONDS)
            self._silent_ticks += 1
            if self._silent_ticks > limits.SILENT_TICKS:
                self.fail("it fell silent")
            self.outbox.put(Frame(Kind.HEARTBEAT))
            self._idle_ticks += 1
            if self._idle_ticks >= limits.IDLE_TICKS and not self.retiring:
                self._retire()
