"""Offers the files of this peer's open models to the other members."""

import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

import trio

from peerd.daemon.weights.activity import Activity
from peerd.engine.files.checkpoint import Checkpoint
from peerd.engine.files.shared.offering import Offered, offered
from peerd.network.bulk import Channel
from peerd.protocol import limits
from peerd.protocol.membership.stock import (
    SECRET_BYTES,
    TICKET_BYTES,
    WEIGHTS_SERVICE,
    AskStock,
    AskTicket,
    MemberLost,
    Stock,
    Ticket,
)
from peerd.protocol.wire.links import Link, Mailbox, Network


class Giver:
    def __init__(self, network: Network, checkpoints: Mapping[str, Checkpoint], activity: Activity) -> None:
        self._network = network
        self._checkpoints = checkpoints
        self._activity = activity
        self._tickets: dict[bytes, Callable[[socket.socket], None]] = {}
        self._threads = trio.CapacityLimiter(limits.TRANSFERS)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        def accept(link: Link) -> Mailbox | None:
            if len(nursery.child_tasks) >= limits.TRANSFERS:
                return None
            nursery.start_soon(self._serve, link, mailbox := Mailbox())
            return mailbox

        async with trio.open_nursery() as nursery:
            with self._network.serve(WEIGHTS_SERVICE, accept):
                task_status.started()
                await trio.sleep_forever()

    def admit(self, ticket: bytes, sock: socket.socket) -> None:
        """Takes over a connection that began with a ticket."""
        self._tickets.pop(ticket, socket.socket.close)(sock)

    async def _serve(self, link: Link, mailbox: Mailbox) -> None:
        """One question, whose answer ends with the link. So a peer that is put out gets no more."""

        async def watch() -> None:
            await mailbox.receive()
            nursery.cancel_scope.cancel()

        with closing(link), trio.move_on_after(limits.TRANSFER_SILENCE_SECONDS) as waiting:
            _, question = await mailbox.receive()
            waiting.deadline = float("inf")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                if isinstance(question, AskStock):
                    link.send(file.stock if (file := await self._find(question.file)) else Stock())
                elif isinstance(question, AskTicket) and (file := await self._find(question.file)):
                    await self._give(link, file)
                nursery.cancel_scope.cancel()

    async def _find(self, sha256: str) -> Offered | None:
        checkpoints = list(self._checkpoints.values())
        return await trio.to_thread.run_sync(
            offered, checkpoints, sha256, abandon_on_cancel=True, limiter=self._threads
        )

    async def _give(self, link: Link, file: Offered) -> None:
        ticket = Ticket(secrets.token_bytes(TICKET_BYTES), secrets.token_bytes(SECRET_BYTES))
        channels, opened = list[Channel](), trio.Event()

        def open_channel(sock: socket.socket) -> None:
            channels.append(Channel(sock, ticket.secret, dialled=False))
            opened.set()

        def give() -> None:
            with closing(channels[0]), file.reading() as read, suppress(MemberLost):
                channels[0].give(read, self._activity.is_busy)

        self._tickets[ticket.id] = open_channel
        try:
            link.send(ticket)
            with trio.move_on_after(limits.TRANSFER_SILENCE_SECONDS):
                await opened.wait()
            if channels:
                await trio.to_thread.run_sync(give, abandon_on_cancel=True, limiter=self._threads)
        finally:
            self._tickets.pop(ticket.id, None)
            for channel in channels:
                channel.interrupt()
