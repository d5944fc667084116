"""The DHT actor. It keeps this peer's view of the swarm; `docs/membership.md` says how."""

from collections import deque
from collections.abc import Sequence

import trio

from peerd.actors.dht.dial_back import Reachability
from peerd.actors.dht.key_sharing import KeySharing, Store
from peerd.actors.dht.members import Members
from peerd.actors.dht.visits import Visits
from peerd.actors.world import World
from peerd.protocol.doctor.status import status_of
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.lifetime import next_beat
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.gossip import choose_neighbours, offer_of
from peerd.protocol.membership.models import choose_model
from peerd.protocol.membership.records import Intent, PeerRecord, Rumour, SpanLoad, entries_among
from peerd.protocol.membership.signing import BadRecord
from peerd.protocol.requests.events import Error
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import (
    DHT_SERVICE,
    Announce,
    BecomeNeighbours,
    Confirmed,
    DialBack,
    EntryLoad,
    GetRecord,
    GetStatus,
    GetSwarm,
    Hello,
    LinkLost,
    Message,
    ModelsReport,
    News,
    Ping,
    Probe,
    StatusReport,
    Suspect,
    Swap,
    SwarmInfo,
    View,
    Watch,
)

_TICK_SECONDS = 0.5
_FIGURES_SECONDS = 2.0  # between views that differ only in loads, speeds and round trips
_COMPARE_SECONDS = 10.0
_STRANGER_SHARE = 0.1  # of the comparisons; these cost a handshake
_SEARCH_SECONDS = 2.0
_CALM_SEARCH_SHARE = 0.1
_SEARCHED_AT_ONCE = 4
_FORMER_PEERS = 32
_DISCOVER_SECONDS = 300.0


class DhtActor:
    def __init__(self, world: World, seeds: Sequence[Contact], store: Store | None = None) -> None:
        """`seeds` come from invites and from the last run."""
        self._world = world
        self._seeds = [seed for seed in seeds if seed.peer != world.contact.peer]
        self._unmet = self._seeds
        self._former: deque[Contact] = deque(maxlen=_FORMER_PEERS)
        self._mailbox = Mailbox()
        self._members = Members(world, self._mailbox, self._follow_change)
        self.yielded = self._members.yielded
        self.keys = KeySharing(world, self._members, store)
        self._watchers: list[Link] = []
        self._wanted: list[PeerRecord] = []
        self._wanted_for: object = None
        self._shown: list[PeerRecord] = []
        self._shown_offers: object = None
        self._shown_at = 0.0
        self._asking_status: dict[Link, GetStatus] = {}
        self._status_wanted = trio.lowlevel.ParkingLot()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        members = self._members
        with self._world.network.serve(DHT_SERVICE, lambda _: self._mailbox):
            try:
                async with trio.open_nursery() as self._nursery:
                    self._visits = Visits(self._world, members, self._nursery)
                    self._reachability = Reachability(self._world, members, self._nursery)
                    await self._nursery.start(self.keys.run)
                    self._visits.start(self._seeds)
                    for task in (
                        self._tick,
                        self._compare,
                        self._search,
                        self._discover,
                        self._report_status,
                    ):
                        self._nursery.start_soon(task)
                    task_status.started()
                    while True:
                        link, message = await self._mailbox.receive()
                        try:
                            self._handle(link, message)
                        except BadRecord as error:
                            link.send(Error.of(InvalidRequest(str(error))))
                            link.fail("its record was refused")
            finally:
                # Waits for no answer. Those who miss the farewell find out by silence.
                if not members.yielded.is_set():  # or it would be taken for the twin's
                    members.own.sign(leaving=True)
                    members.neighbours.tell([Rumour(members.own.signed)])
                members.neighbours.keep([], members.own.signed)

    def _handle(self, link: Link, message: Message) -> None:
        members, local = self._members, link.remote == self._world.network.peer
        match message:
            case News(rumours):
                members.hear(rumours, link.remote)
            case Hello():
                link.send(members.welcome(message, link.remote))
                if link.remote in members.directory and link.remote not in members.own.round_trips:
                    self._visits.start_timing(members.directory.record(link.remote).contact)
            case Swap():
                link.send(members.answer(message, link.remote))
            case BecomeNeighbours(signed):
                members.runs_on[link] = members.meet(signed, link.remote).run
                members.neighbours.add(link)
            case Ping():
                link.send(Confirmed())
            case DialBack(signed):
                self._reachability.dial_back(link, members.meet(signed, link.remote).contact)
            case GetRecord():
                link.send(View([members.own.current()]))
            case GetSwarm():
                default, *others = (model.manifest for model in members.served)
                serial = members.own.models.default.serial if members.own.models.default else 0
                link.send(SwarmInfo(default, entries_among(members.live), others, serial))
            case GetStatus():
                self._asking_status[link] = message
                self._status_wanted.unpark()
            case SpanLoad() | EntryLoad() | Intent() if local:
                members.own.report(link, message)
                members.refresh_own()
                if isinstance(message, Intent):
                    self._show()
            case ModelsReport() if local:
                members.models = {model.manifest.digest: model for model in message.open}
                members.own.report_models(message)
                members.refresh_own()
            case Watch() if local:
                self._show()
                self._watchers.append(link)
                live = members.live
                if len(self._watchers) == 1:
                    self._shown, self._shown_offers = live, self._offers(live)
                link.send(View(live))
            case Suspect(peer) if local:
                members.lose(peer, "a session lost it")
                self._retry()
            case Probe() if local:
                self._visits.start(self._missing())
            case Announce() if local:
                self._nursery.start_soon(self._announce, link)
            case LinkLost():
                self._drop(link, message)
            case _:
                link.fail(f"a DHT actor does not take {type(message).__name__}")

    def _drop(self, link: Link, loss: LinkLost) -> None:
        members = self._members
        self._watchers = [watcher for watcher in self._watchers if watcher is not link]
        members.runs_on.pop(link, None)
        if members.own.withdraw(link):
            members.refresh_own()
        chosen = members.neighbours.is_chosen(link)
        if members.neighbours.remove(link) and (chosen or loss.peer_lost):
            members.lose_unless_linked(link.remote, loss.reason)

    def _follow_change(self) -> None:
        self._choose_neighbours()
        self._show()
        self.keys.offer()

    def _choose_neighbours(self) -> None:
        members, inbound = self._members, self._members.own.inbound
        if (inputs := (members.directory.revision, inbound)) != self._wanted_for:
            self._wanted = choose_neighbours(
                self._world.network.peer, members.directory.live, inbound=inbound
            )
            self._wanted_for = inputs
        # Where nobody can be dialled, the links that exist are all there is.
        wanted = self._wanted or members.within_reach
        # A new link carries only later news, so an exchange covers what came before it.
        self._visits.start(record.contact for record in members.neighbours.keep(wanted, members.own.signed))

    def _show(self) -> None:
        """Watchers hear at once of who offers what, and now and then of the figures."""
        if not self._watchers:
            return
        live, now = self._members.live, trio.current_time()
        offers, figures_due = self._offers(live), now - self._shown_at >= _FIGURES_SECONDS
        if offers != self._shown_offers or (figures_due and _figures(live) != _figures(self._shown)):
            self._shown, self._shown_offers, self._shown_at = live, offers, now
            for watcher in self._watchers:
                watcher.send(View(live))

    def _offers(self, live: Sequence[PeerRecord]) -> object:
        return offer_of(live[0]), self._members.directory.revision

    def _missing(self) -> list[Contact]:
        directory, removed = self._members.directory, self._world.network.keyring.keys.removed
        earlier = [contact for contact in [*self._seeds, *self._former] if contact.peer not in removed]
        unknown = [contact for contact in earlier if contact.peer not in directory]
        return list(dict.fromkeys([*(record.contact for record in directory.gone), *unknown]))

    def _retry(self) -> None:
        members = self._members
        for record in members.directory.take_due(trio.current_time()):
            if record.inbound or members.own.inbound:
                self._visits.start([record.contact])
            else:  # neither can dial the other, so only the swarm can judge it
                members.directory.reach(record.peer)

    async def _announce(self, link: Link) -> None:
        self._members.refresh_own()
        await self._visits.exchange_with_all(also=self._unmet)
        self._unmet = []  # those that did not answer are searched for, and must not delay each claim
        self.keys.heed_objection(tried_all=True)
        link.send(Confirmed())

    async def _report_status(self) -> None:
        """One round of questions serves all who asked before it began."""
        while True:
            while not self._asking_status:
                await self._status_wanted.park()
            askers, self._asking_status = self._asking_status, {}
            self._visits.start(record.contact for record in self._members.directory.gone)
            live, gone = await self._visits.gather_records()
            answers = {question: self._status(question, live, gone) for question in set(askers.values())}
            for link, question in askers.items():
                link.send(answers[question])

    def _status(
        self, question: GetStatus, live: Sequence[PeerRecord], gone: Sequence[PeerRecord]
    ) -> StatusReport | Error:
        served = self._members.served
        try:
            manifests = [model.manifest for model in served]
            asked = manifests[0] if question.model is None else choose_model(question.model, manifests)
        except InvalidRequest as error:
            return Error.of(error)
        model = self._members.models[asked.digest]
        return StatusReport(status_of(model, self._world.network.peer, live, gone, served))

    async def _tick(self) -> None:
        members = self._members
        while True:
            await next_beat(_TICK_SECONDS)
            members.refresh_own()
            members.directory.expire(trio.current_time())
            self._retry()
            self._follow_change()
            self._reachability.check_if_due()
            self.keys.heed_objection()

    async def _compare(self) -> None:
        """Repairs what rumours missed, and keeps the round trips fresh."""
        members, random = self._members, self._world.random
        while True:
            await trio.sleep(self._world.jitter(_COMPARE_SECONDS))
            for record in members.directory.forget_old(trio.current_time()):
                members.own.round_trips.pop(record.peer, None)
                self._former.append(record.contact)
            records, linked = members.within_reach, members.neighbours.peers
            if random.random() >= _STRANGER_SHARE:
                records = [record for record in records if record.peer in linked]
            if records:
                self._visits.start([random.choice(records).contact])

    async def _search(self) -> None:
        """Finds the other side of a healed partition. A peer that is alone or filtered tries harder."""
        members, random = self._members, self._world.random
        while True:
            await trio.sleep(self._world.jitter(_SEARCH_SECONDS))
            self._visit_unless_live(self._world.network.sighted)
            eager = not (members.directory.live and members.own.inbound)
            if eager or random.random() < _CALM_SEARCH_SHARE:
                missing = self._missing()
                self._visits.start(
                    random.sample(missing, min(len(missing), _SEARCHED_AT_ONCE if eager else 1))
                )

    async def _discover(self) -> None:
        """Kademlia finds the peers whose addresses nobody here has. Each round costs many handshakes."""
        await trio.sleep(self._world.jitter(_COMPARE_SECONDS))
        while True:
            self._visit_unless_live(await self._world.network.discover(f"peerd/{self._members.own.model}"))
            await trio.sleep(self._world.jitter(_DISCOVER_SECONDS))

    def _visit_unless_live(self, found: Sequence[Contact]) -> None:
        self._visits.start(contact for contact in found if not self._members.directory.is_live(contact.peer))


def _figures(records: Sequence[PeerRecord]) -> object:
    return [(record.spans, record.sessions, record.round_trips) for record in records]
