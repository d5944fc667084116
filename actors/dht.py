"""The DHT actor. It keeps this peer's view of the swarm, and this peer's own signed record."""

from collections.abc import Sequence

import trio

from peerd.actors.world import World
from peerd.protocol import limits, version
from peerd.protocol.contact import Contact
from peerd.protocol.directory import BadRecord, Directory, check_record, sign_record
from peerd.protocol.errors import InvalidRequest, SwarmError
from peerd.protocol.events import Error
from peerd.protocol.links import Link, Mailbox, ask
from peerd.protocol.messages import (
    DHT_SERVICE,
    Announce,
    Confirmed,
    EntryLoad,
    GetStatus,
    GetSwarm,
    Hello,
    LinkLost,
    Message,
    Probe,
    StatusReport,
    Suspect,
    SwarmInfo,
    View,
    Watch,
    Welcome,
)
from peerd.protocol.records import Intent, PeerRecord, SignedRecord, SpanLoad
from peerd.protocol.status import status_of

_GOSSIP_SECONDS = 3.0
_RETRY_SECONDS = 0.5
_DISCOVER_SECONDS = 30.0


def entries_among(records: Sequence[PeerRecord]) -> list[Contact]:
    entries = [r.contact for r in records if r.sessions is not None and r.inbound and not r.intent.stopping]
    return entries[: limits.ENTRIES_OFFERED]


class DhtActor:
    def __init__(self, world: World, seeds: Sequence[Contact]) -> None:
        """`seeds` come from invites and from the last run."""
        self._world = world
        self._seeds = [seed for seed in seeds if seed.peer != world.contact.peer]
        self._mailbox = Mailbox()
        self._directory = Directory()
        self._sequence = 0
        self._loads: dict[Link, SpanLoad | EntryLoad | Intent] = {}  # each lasts as long as its actor's link
        self._leaving = False
        self._watchers: list[Link] = []
        self._published: object = None
        self._probing: set[str] = set()
        self._asking_status: dict[Link, None] = {}
        self._status_wanted = trio.lowlevel.ParkingLot()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with self._world.network.serve(DHT_SERVICE, lambda _: self._mailbox):
            try:
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self._gossip)
                    self._nursery.start_soon(self._retry_gone)
                    self._nursery.start_soon(self._discover)
                    self._nursery.start_soon(self._report_status)
                    task_status.started()
                    while True:
                        self._handle(*await self._mailbox.receive())
            finally:
                self._say_farewell()

    def _handle(self, link: Link, message: Message) -> None:
        local = link.remote == self._world.contact.peer
        match message:
            case Hello():
                self._welcome(link, message)
            case GetSwarm():
                link.send(SwarmInfo(self._world.model.manifest, entries_among(self._live())))
            case GetStatus():
                self._asking_status[link] = None
                self._status_wanted.unpark()
            case SpanLoad() | EntryLoad() | Intent() if local:
                self._loads[link] = message
                self._publish()
            case Watch() if local:
                self._watchers.append(link)
                link.send(View(self._live()))
            case Suspect(peer) if local:
                self._lose(peer, "a session lost it")
                self._probe([record.contact for record in self._directory.gone if record.peer == peer])
            case Probe() if local:
                self._probe(
                    [*(record.contact for record in self._directory.gone), *self._unknown(self._seeds)]
                )
            case Announce() if local:
                self._nursery.start_soon(self._announce, link)
            case _:
                if not isinstance(message, LinkLost):
                    link.close(f"a DHT actor does not take {type(message).__name__}")
                self._watchers = [watcher for watcher in self._watchers if watcher is not link]
                if self._loads.pop(link, None):
                    self._publish()

    def _own_record(self) -> PeerRecord:
        entries = [load.sessions for load in self._loads.values() if isinstance(load, EntryLoad)]
        return PeerRecord(
            contact=self._world.contact,
            sequence=self._sequence,
            model=self._world.model.manifest.digest,
            release=version.RELEASE,
            lifetime=limits.RECORD_LIFETIME_SECONDS,
            spans=tuple(load for load in self._loads.values() if isinstance(load, SpanLoad)),
            sessions=sum(entries) if entries else None,
            tasks=trio.lowlevel.current_statistics().tasks_living,
            leaving=self._leaving,
            wire=version.WIRE,
            intent=next((load for load in self._loads.values() if isinstance(load, Intent)), Intent()),
        )

    def _sign_own_record(self, above: int = 0) -> SignedRecord:
        """A restarted peer learns its old sequence number from others, so it need not be stored."""
        self._sequence = max(self._sequence, min(above, 2**61)) + 1
        return sign_record(self._own_record(), self._world.network.sign)

    def _live(self) -> list[PeerRecord]:
        return [self._own_record(), *self._directory.live]

    def _unknown(self, contacts: Sequence[Contact]) -> list[Contact]:
        known = self._directory.sequences
        return [contact for contact in contacts if contact.peer not in known]

    def _publish(self) -> None:
        """Watchers hear of changes in who offers what, not of each change in load."""
        live = self._live()
        offers = [
            (r.contact, r.sessions is None, r.intent, [(load.span, load.draining) for load in r.spans])
            for r in live
        ]
        if offers != self._published:
            self._published = offers
            for watcher in self._watchers:
                watcher.send(View(live))

    def _learn(self, signed: SignedRecord, sender: str) -> None:
        record = check_record(signed, self._world.model, self._world.network.verify)
        if record.peer != self._world.contact.peer:
            self._directory.learn(record, signed, trio.current_time(), first_hand=record.peer == sender)

    def _lose(self, peer: str, reason: str) -> None:
        if any(record.peer == peer for record in self._directory.live):
            self._world.log.warning("peer lost", remote=peer, reason=reason)
            self._directory.lose(peer, trio.current_time())
        self._publish()

    def _welcome(self, link: Link, hello: Hello) -> None:
        before = self._directory.sequences.get(link.remote, 0)
        try:
            self._learn(hello.record, link.remote)
        except BadRecord as error:
            self._world.log.warning("record ignored", remote=link.remote, reason=str(error))
            link.send(Error.of(InvalidRequest(str(error))))
            return
        self._publish()
        others = self._directory.newer_than(hello.known | {link.remote: 2**63}, trio.current_time())
        own = self._sign_own_record(above=hello.known.get(self._world.contact.peer, 0))
        link.send(Welcome(own, others, before))

    async def _exchange(self, contact: Contact) -> None:
        """Swaps records with one peer. It is live afterwards if, and only if, it answered."""
        hello = Hello(self._sign_own_record(), self._directory.sequences)
        sent = self._sequence
        try:
            welcome = await ask(self._world.network, contact, DHT_SERVICE, hello, Welcome)
        except SwarmError as error:
            self._lose(contact.peer, error.message)
            return
        for signed in [welcome.record, *welcome.others]:
            try:
                self._learn(signed, contact.peer)
            except BadRecord as error:
                self._world.log.warning("record ignored", remote=contact.peer, reason=str(error))
        self._publish()
        if welcome.your_sequence > self._sequence or welcome.your_sequence == sent:
            self._sequence = max(self._sequence, welcome.your_sequence)  # it holds one from our last run
            await self._exchange(contact)

    async def _exchange_with_all(self, also: Sequence[Contact] = ()) -> None:
        """Reaches the peers that it learns of on the way, too."""
        asked: set[str] = set()

        async def visit(contact: Contact | None) -> None:
            if contact is not None:
                await self._exchange(contact)
            for other in [*(record.contact for record in self._directory.live), *also]:
                if other.peer not in asked:
                    asked.add(other.peer)
                    nursery.start_soon(visit, other)

        async with trio.open_nursery() as nursery:
            await visit(None)

    def _probe(self, contacts: Sequence[Contact]) -> None:
        async def probe(contact: Contact) -> None:
            await self._exchange(contact)
            self._probing.remove(contact.peer)

        for contact in contacts:
            if contact.peer not in self._probing:
                self._probing.add(contact.peer)
                self._nursery.start_soon(probe, contact)

    async def _announce(self, link: Link) -> None:
        await self._exchange_with_all(also=self._seeds)
        link.send(Confirmed())

    async def _report_status(self) -> None:
        """One round of exchanges serves all who asked before it began."""
        while True:
            while not self._asking_status:
                await self._status_wanted.park()
            askers, self._asking_status = self._asking_status, {}
            self._probe([record.contact for record in self._directory.gone])
            await self._exchange_with_all()
            own = self._world.contact.peer
            report = StatusReport(status_of(self._world.model, own, self._live(), self._directory.gone))
            for link in askers:
                link.send(report)

    async def _gossip(self) -> None:
        while True:
            await trio.sleep(self._world.jitter(_GOSSIP_SECONDS))
            live = [record.contact for record in self._directory.live]
            self._probe([self._world.random.choice(live)] if live else self._unknown(self._seeds))

    async def _retry_gone(self) -> None:
        while True:
            await trio.sleep(_RETRY_SECONDS)
            if due := self._directory.take_due(trio.current_time()):
                self._publish()
                self._probe([record.contact for record in due])

    async def _discover(self) -> None:
        """Kademlia finds the peers that gossip cannot, such as those beyond a healed partition."""
        self._probe(self._seeds)
        await trio.sleep(self._world.jitter(_GOSSIP_SECONDS))
        while True:
            found = await self._world.network.discover(f"peerd/{self._world.model.manifest.digest}")
            live = {record.peer for record in self._live()}
            self._probe(
                [contact for contact in [*found, *self._unknown(self._seeds)] if contact.peer not in live]
            )
            await trio.sleep(self._world.jitter(_DISCOVER_SECONDS))

    def _say_farewell(self) -> None:
        """Waits for no answer. Those who miss it find out by silence."""
        self._leaving = True
        self._loads.clear()
        farewell = Hello(self._sign_own_record(), self._directory.sequences)
        for record in self._directory.live:
            link = self._world.network.open(record.contact, DHT_SERVICE, Mailbox())
            link.send(farewell)
            link.close()
