"""The peers through which a client can reach the swarm."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import trio

from peerd.protocol import limits
from peerd.protocol.errors import SwarmError, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.keys import OUTDATED, Keys
from peerd.protocol.wire.links import Network, ask
from peerd.protocol.wire.messages import WireMessage

Reply = TypeVar("Reply")


class Entries:
    def __init__(self, network: Network, invited: Sequence[Contact]) -> None:
        self.network = network
        self.model: str | None = None  # the digest that dialogues ask for, unless they are told another
        self.new_key: Callable[[], Awaitable[bytes]] | None = None  # where to turn once ours is outdated
        self._invited = {contact.peer: contact for contact in invited}
        self._learned: dict[str, Contact] = {}
        self._lost_at: dict[str, float] = {}

    def learn(self, contacts: Sequence[Contact]) -> None:
        newest = {contact.peer: contact for contact in contacts}
        earlier = [(peer, contact) for peer, contact in self._learned.items() if peer not in newest]
        self._learned = newest | dict(earlier[: limits.ENTRIES_OFFERED])
        self._lost_at = {peer: at for peer, at in self._lost_at.items() if peer in self._all}

    def lose(self, peer: str) -> None:
        self._lost_at[peer] = trio.current_time()

    @property
    def _all(self) -> dict[str, Contact]:
        """An invite's addresses come first, and then any that its issuer has announced since."""
        merged = dict(self._invited)
        for peer, learned in self._learned.items():
            addresses = dict.fromkeys((*merged.get(peer, learned).addresses, *learned.addresses))
            merged[peer] = Contact(peer, tuple(addresses))
        return merged

    def in_order(self) -> list[Contact]:
        """The invites' issuers first, and those lately lost last."""
        lately = trio.current_time() - limits.AVOID_SECONDS
        return sorted(self._all.values(), key=lambda c: max(self._lost_at.get(c.peer, lately), lately))

    async def renew(self, refused: bytes) -> bool:
        """Whether there is another key to try than the one that was `refused`."""
        keyring = self.network.keyring
        if self.new_key and keyring.key == refused:
            with suppress(SwarmError):
                keyring.replace(Keys(await self.new_key()))
        return keyring.key != refused

    async def ask(self, service: str, question: WireMessage, expected: type[Reply]) -> Reply:
        failures, key = [], self.network.keyring.key
        for contact in self.in_order():
            try:
                return await ask(self.network, contact, service, question, expected)
            except Unreachable as failure:
                if failure.message == OUTDATED and await self.renew(key):
                    return await self.ask(service, question, expected)
                self.lose(contact.peer)
                failures.append(failure)
        raise failures[0]
