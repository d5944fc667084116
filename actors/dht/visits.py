"""The questions that one DHT actor puts to others: to compare directories, and for fresh figures."""

from collections.abc import Iterable, Sequence

import trio

from peerd.actors.dht.members import Members
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.errors import SwarmError, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.gossip import smoothed
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.membership.signing import BadRecord, check_contents
from peerd.protocol.wire.links import Reply, ask
from peerd.protocol.wire.messages import (
    DHT_SERVICE,
    Confirmed,
    GetRecord,
    News,
    Ping,
    View,
    Welcome,
    WireMessage,
)

_HELLOS = 3
_ANSWER_SECONDS = (
    30.0  # heartbeats find a dead peer much sooner; this is for one that beats and never answers
)
_STATUS_SECONDS = limits.DIAL_SECONDS + 2


class Visits:
    def __init__(self, world: World, members: Members, nursery: trio.Nursery) -> None:
        self._world = world
        self._members = members
        self._nursery = nursery
        self._visiting: set[Contact] = set()
        self._timing: set[str] = set()

    def start(self, contacts: Iterable[Contact]) -> None:
        async def visit(contact: Contact) -> None:
            await self._exchange(contact)
            self._visiting.remove(contact)

        for contact in contacts:
            if contact not in self._visiting and contact.peer != self._world.network.peer:
                self._visiting.add(contact)
                self._nursery.start_soon(visit, contact)

    def start_timing(self, contact: Contact) -> None:
        """For a peer that has just spoken, so that no dial is counted."""
        if contact.peer not in self._timing:
            self._timing.add(contact.peer)
            self._nursery.start_soon(self._time, contact)

    async def exchange_with_all(self, also: Sequence[Contact]) -> None:
        """Reaches the peers that it learns of on the way, too."""
        asked: set[str] = set()

        async def visit(contact: Contact | None) -> None:
            if contact is not None:
                await self._exchange(contact)
            for other in [*(record.contact for record in self._members.within_reach), *also]:
                if other.peer not in asked:
                    asked.add(other.peer)
                    nursery.start_soon(visit, other)

        async with trio.open_nursery() as nursery:
            await visit(None)

    async def gather_records(self) -> tuple[list[PeerRecord], list[PeerRecord]]:
        """The live and the gone. A peer that this one has no way to ask is shown by its last record."""
        members = self._members
        fresh: dict[str, PeerRecord] = {}
        asked = {record.peer: record.contact for record in members.within_reach}

        async def fetch(contact: Contact) -> None:
            try:
                for record in (await self._ask(contact, GetRecord(), View)).live:
                    check_contents(record, members.models)
                    if record.peer == contact.peer:
                        fresh[record.peer] = record
            except SwarmError as error:
                members.lose_unless_linked(contact.peer, error.message)
            except BadRecord as error:
                members.complaints.note(contact.peer, str(error))

        with trio.move_on_after(_STATUS_SECONDS):
            async with trio.open_nursery() as nursery:
                for contact in asked.values():
                    nursery.start_soon(fetch, contact)
        silent = asked.keys() - fresh.keys()
        live = [fresh.get(record.peer, record) for record in members.live if record.peer not in silent]
        gone = members.directory.gone + [r for r in members.directory.live if r.peer in silent]
        return live, gone

    async def _exchange(self, contact: Contact) -> None:
        """Afterwards both hold the newer of all that either knew, or the peer is lost."""
        members = self._members
        try:
            for _ in range(_HELLOS):
                welcome = await self._ask(contact, members.hello(), Welcome)
                record = members.meet(welcome.record, contact.peer)
                if welcome.yours is None:
                    break
                members.hear([welcome.yours], contact.peer)
            if swap := members.swap_after(welcome):
                members.hear((await self._ask(contact, swap, News)).rumours, contact.peer)
        except (SwarmError, BadRecord) as error:
            members.lose_unless_linked(contact.peer, str(error))
        else:
            self.start_timing(record.contact)

    async def _time(self, contact: Contact) -> None:
        round_trips = self._members.own.round_trips
        try:
            sample = min([await self._ping(contact), await self._ping(contact)])
            if contact.peer in self._members.directory:
                round_trips[contact.peer] = smoothed(round_trips.get(contact.peer), sample)
        except SwarmError:
            pass  # its neighbours will notice if it has gone
        self._timing.remove(contact.peer)

    async def _ping(self, contact: Contact) -> float:
        started = trio.current_time()
        await self._ask(contact, Ping(), Confirmed)
        return min(trio.current_time() - started, _ANSWER_SECONDS)

    async def _ask(self, contact: Contact, question: WireMessage, expected: type[Reply]) -> Reply:
        with trio.move_on_after(_ANSWER_SECONDS):
            return await ask(self._world.network, contact, DHT_SERVICE, question, expected)
        raise Unreachable(f"it did not answer within {_ANSWER_SECONDS:.0f} s")
