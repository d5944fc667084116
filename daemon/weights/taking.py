"""The swarm's members, as the threads that load a model see them."""

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import trio

from peerd.daemon.weights.activity import Activity
from peerd.engine.files.shared.members import Read
from peerd.network.bulk import Channel, dial_bulk
from peerd.protocol import limits, version
from peerd.protocol.errors import SwarmError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.stock import (
    WEIGHTS_SERVICE,
    AskStock,
    AskTicket,
    MemberLost,
    Piece,
    Stock,
    Ticket,
)
from peerd.protocol.wire.links import Link, Mailbox, Network, ask

_SHUNNED_SECONDS = 10.0  # after a dial that had to time out, which would delay every file


class SwarmMembers:
    def __init__(self, network: Network, seeds: Sequence[Contact]) -> None:
        self.activity = Activity(network)
        self.received_bytes = 0
        self._network = network
        self._loop = trio.lowlevel.current_trio_token()
        self._seeds: dict[str, Contact] = {}
        self._asked: dict[str, Contact] = {}
        self._shunned_until: dict[str, float] = {}
        self._offered: dict[str, set[str]] = {}  # the files, by peer
        self._silent_since: dict[str, float] = {}
        self._counting = threading.Lock()
        self.meet(seeds)

    def meet(self, contacts: Iterable[Contact]) -> None:
        """Whom to ask until the DHT knows of others."""
        for contact in contacts:
            self._seeds.setdefault(contact.peer, contact)

    def ask(self, sha256: str) -> dict[str, Stock]:
        return trio.from_thread.run(self._ask_all, sha256, trio_token=self._loop)

    def awaits(self, files: Collection[str]) -> bool:
        def awaits() -> bool:
            earliest = trio.current_time() - limits.SOURCE_WAIT_SECONDS
            silent = (peer for peer, since in self._silent_since.items() if since > earliest)
            return any(self._offered[peer].intersection(files) for peer in silent)

        return trio.from_thread.run_sync(awaits, trio_token=self._loop)

    @contextmanager
    def connect(self, peer: str, sha256: str) -> Iterator[Read]:
        link, channel = trio.from_thread.run(self._open, self._asked[peer], sha256, trio_token=self._loop)

        def read(ranges: Sequence[Piece]) -> Iterator[bytes]:
            for chunk in channel.take(ranges, self.activity.is_busy):
                with self._counting:
                    self.received_bytes += len(chunk)
                yield chunk

        try:
            with closing(channel):
                yield read
        finally:
            with suppress(trio.RunFinishedError):
                self._loop.run_sync_soon(link.close)

    def _contacts(self) -> list[Contact]:
        own, now = self._network.peer, trio.current_time()
        if others := [record for record in self.activity.live() if record.peer != own]:
            contacts = [r.contact for r in others if r.inbound and r.wire >= version.WEIGHTS_WIRE]
        else:
            contacts = [contact for contact in self._seeds.values() if contact.peer != own]
        return [contact for contact in contacts if self._shunned_until.get(contact.peer, now) <= now]

    async def _ask_all(self, sha256: str) -> dict[str, Stock]:
        """A member may first have to read its file. It is waited for unless another has all of it."""
        stocks: dict[str, Stock] = {}
        silent = set(self._offered)

        async def ask_one(contact: Contact) -> None:
            try:
                stock = await ask(self._network, contact, WEIGHTS_SERVICE, AskStock(sha256), Stock)
            except SwarmError:
                if trio.current_time() - began >= limits.DIAL_SECONDS / 2:
                    self._shunned_until[contact.peer] = trio.current_time() + _SHUNNED_SECONDS
                return
            silent.discard(contact.peer)
            self._silent_since.pop(contact.peer, None)
            if stock.size:
                self._offered.setdefault(contact.peer, set()).add(sha256)
                stocks[contact.peer], self._asked[contact.peer] = stock, contact
            if stock.whole:
                scope.deadline = min(scope.deadline, trio.current_time() + limits.TRANSFER_SILENCE_SECONDS)

        began = trio.current_time()
        with trio.move_on_after(limits.STALLED_LOADING_SECONDS) as scope:
            async with trio.open_nursery() as nursery:
                for contact in self._contacts():
                    nursery.start_soon(ask_one, contact)
        for peer in silent:
            self._silent_since.setdefault(peer, trio.current_time())
        return stocks

    async def _open(self, contact: Contact, sha256: str) -> tuple[Link, Channel]:
        link = self._network.open(contact, WEIGHTS_SERVICE, mailbox := Mailbox())
        try:
            link.send(AskTicket(sha256))
            with trio.move_on_after(2 * limits.TRANSFER_SILENCE_SECONDS):
                if isinstance(ticket := (await mailbox.receive())[1], Ticket):
                    return link, await dial_bulk(contact, ticket)
            raise MemberLost("it gave no ticket")
        except BaseException:
            link.close()
            raise
