"""Finds out whether others can dial this peer, by asking neighbours to try."""

import math

import trio

from peerd.actors.dht.members import Members
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.errors import SwarmError, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.wire.links import Link, ask
from peerd.protocol.wire.messages import DHT_SERVICE, DialBack, DialledBack

_RECHECK_SECONDS = 600.0
_AFTER_A_DOUBT_SECONDS = 20.0
_WITNESSES = 2


class Reachability:
    def __init__(self, world: World, members: Members, nursery: trio.Nursery) -> None:
        self._world = world
        self._members = members
        self._nursery = nursery
        self._checking = False
        self._checked: Contact | None = None
        self._checked_at = -math.inf
        self._dialling_back: set[str] = set()

    def check_if_due(self) -> None:
        wait = _AFTER_A_DOUBT_SECONDS if self._members.was_doubted else _RECHECK_SECONDS
        due = self._checked != self._world.contact or trio.current_time() >= self._checked_at + wait
        if due and not self._checking and (witnesses := self._choose_witnesses()):
            self._checking = True
            self._nursery.start_soon(self._check, witnesses)

    def dial_back(self, link: Link, contact: Contact) -> None:
        async def dial() -> None:
            try:
                await self._world.network.probe(contact)
            except Unreachable:
                link.send(DialledBack(reached=False))
            else:
                link.send(DialledBack(reached=True))
            self._dialling_back.remove(contact.peer)

        if contact.peer in self._dialling_back:
            link.close("it is being dialled already")
        else:
            self._dialling_back.add(contact.peer)
            self._nursery.start_soon(dial)

    def _choose_witnesses(self) -> list[Contact]:
        """One that is filtered itself may share our network, and reach us where nobody else does."""
        linked = set(self._members.neighbours.peers)
        records = [record for record in self._members.directory.live if record.peer in linked]
        records = [record for record in records if record.inbound] or records
        self._world.random.shuffle(records)
        return [record.contact for record in records * _WITNESSES][:_WITNESSES]

    async def _check(self, witnesses: list[Contact]) -> None:
        members, contact = self._members, self._world.contact
        members.was_doubted = False
        reached = await self._is_reached_by(witnesses)
        self._checking = False
        if reached is None or contact != self._world.contact:
            self._checked = None
            return
        self._checked, self._checked_at = contact, trio.current_time()
        if reached != members.own.inbound:
            members.own.inbound = reached
            self._world.log.info(
                "others can dial this peer again"
                if reached
                else "others cannot dial this peer, so it keeps connections open to them"
            )
            members.refresh_own()

    async def _is_reached_by(self, witnesses: list[Contact]) -> bool | None:
        """None if one of them gave no answer."""
        try:
            for witness in witnesses:
                question = DialBack(self._members.own.signed)
                with trio.fail_after(4 * limits.DIAL_SECONDS):
                    answer = await ask(self._world.network, witness, DHT_SERVICE, question, DialledBack)
                if answer.reached:
                    return True
        except (SwarmError, trio.TooSlowError):
            return None
        return False
