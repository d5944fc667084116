"""Tells the swarm's members on a LAN where this peer is, and remembers where they said that they are."""

from collections.abc import Callable
from contextlib import nullcontext

import trio

from peerd.network.lan.board import Board
from peerd.network.lan.notices import Presence, seal, unseal
from peerd.network.p2p import Node, interfaces
from peerd.protocol import limits
from peerd.protocol.membership.contact import Address, Contact

# Long enough for a dial to the old address to fail, and for the next to begin.
_FRESH_SECONDS = 4 * limits.DIAL_SECONDS


class Neighbourhood:
    """Knows nobody until it runs."""

    def __init__(self, key: Callable[[], bytes], warn: Callable[[str], object]) -> None:
        self._board = Board(lambda: self._hosts, warn)
        # Set while no route leads to the swarm's known addresses. It is then sought on every network.
        self.searching = False
        self._key = key
        self._hosts: list[str] = []
        self._read: set[str] = set()
        self._members: dict[str, tuple[Contact, float]] = {}

    @property
    def contacts(self) -> list[Contact]:
        return [contact for contact, _ in self._members.values()]

    @property
    def sighted(self) -> list[Contact]:
        return [
            contact for contact, at in self._members.values() if trio.current_time() < at + _FRESH_SECONDS
        ]

    def locate(self, contact: Contact) -> Contact:
        """Adds the addresses that the peer last gave here. The known ones stay, as that may be a replay."""
        heard = self._members[contact.peer][0].addresses if contact.peer in self._members else ()
        new = [each for each in heard if each not in contact.addresses][: limits.ADDRESSES_PER_PEER // 2]
        return Contact(contact.peer, (*contact.addresses[: limits.ADDRESSES_PER_PEER - len(new)], *new))

    async def run(self, node: Node, task_status: trio.TaskStatus[Board]) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self._board.run)
            task_status.started(self._board)
            while True:
                key, own = self._key(), self._find_self(node)
                self._read.clear()  # another key may open other notices
                with self._board.posting(Presence(seal(own, key, b"presence"))) if own else nullcontext():
                    while (self._key(), self._find_self(node)) == (key, own):
                        self._read_news(key, node.peer)
                        await self._board.wait()

    def _find_self(self, node: Node) -> Contact | None:
        """A peer that searches offers every address, and listens at one once it has heard a member there."""
        listened = [address.host for address in node.listening if not address.is_loopback]
        further = [host for host in interfaces.lan_hosts() if host not in listened] if self.searching else []
        self._hosts = [*listened, *further]
        addresses = [*node.addresses, *(Address(host, node.port) for host in further)]
        outward = [address for address in addresses if not address.is_loopback]
        return Contact(node.peer, tuple(outward[: limits.ADDRESSES_PER_PEER])) if outward else None

    def _read_news(self, key: bytes, own: str) -> None:
        for name, notice in self._board.heard.items():
            if name not in self._read and isinstance(notice, Presence):
                contact = unseal(notice.contact, key, b"presence", Contact)
                if contact is not None and contact.peer != own:
                    self._members[contact.peer] = contact, trio.current_time()
        self._read = set(self._board.heard)
        while len(self._members) > limits.KNOWN_PEERS:
            del self._members[next(iter(self._members))]
