"""What a peer believes about the swarm, and how it passes on each change. Nothing here waits."""

from collections.abc import Callable, Iterable

import trio

from peerd.actors.dht.complaints import Complaints
from peerd.actors.dht.neighbours import Neighbours
from peerd.actors.dht.own_record import OwnRecord
from peerd.actors.world import World
from peerd.protocol.membership.directory import Directory, digests_of, in_buckets, version_of
from peerd.protocol.membership.gossip import must_yield
from peerd.protocol.membership.models import served
from peerd.protocol.membership.records import Incarnation, PeerRecord, Rumour, SignedRecord
from peerd.protocol.membership.signing import BadRecord, check_record
from peerd.protocol.model import ModelInfo
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import Hello, News, Swap, Welcome


class Members:
    def __init__(self, world: World, mailbox: Mailbox, changed: Callable[[], None]) -> None:
        self.directory = Directory()
        self.own = OwnRecord(world, self.directory)
        self.models = {self.own.model: world.model}  # those that are open here
        self.neighbours = Neighbours(world.network, mailbox)
        self.complaints = Complaints(world.log)
        self.was_doubted = False  # since this was last reset
        self.yielded = trio.Event()  # to a twin that ran first; it then signs nothing more
        self.runs_on: dict[Link, Incarnation | None] = {}  # who is behind each link that a neighbour opened
        self._world = world
        self._peer = world.network.peer
        self._changed = changed

    @property
    def live(self) -> list[PeerRecord]:
        return [self.own.current(), *self.directory.live]

    @property
    def served(self) -> list[ModelInfo]:
        default = self.own.models.default
        return served(self.models, self.live, default.digest if default else self.own.model)

    @property
    def within_reach(self) -> list[PeerRecord]:
        linked = set(self.neighbours.peers)
        return [record for record in self.directory.live if record.inbound or record.peer in linked]

    def refresh_own(self) -> None:
        if self.own.is_outdated:
            self.tell_own()

    def tell_own(self, *, above: int = 0) -> None:
        if self.yielded.is_set():
            return
        self.own.sign(above=above)
        self.neighbours.tell([Rumour(self.own.signed)])
        self._changed()

    def meet(self, signed: SignedRecord, sender: str) -> PeerRecord:
        """Takes a peer's record from its own mouth. Raises `BadRecord`, which it has logged."""
        try:
            record = self._check(signed)
            if record.peer != sender or sender == self._peer:
                raise BadRecord(f"it gave the record of {record.peer} as its own")
        except BadRecord as error:
            self.complaints.note(sender, str(error))
            raise
        is_news = self._learn(record, Rumour(signed))
        if is_news:
            self.neighbours.tell([Rumour(signed)], but=sender)
        if self.directory.reach(sender) or is_news:
            self._changed()
        return record

    def hear(self, rumours: Iterable[Rumour], sender: str) -> None:
        news, now = [], trio.current_time()
        for rumour in rumours:
            try:
                record = self._check(rumour.signed)
            except BadRecord as error:
                self.complaints.note(sender, str(error))
                continue
            if record.peer == self._peer:
                self._hear_of_self(record, rumour)
            elif self._learn(record, rumour):
                news.append(rumour)
            elif self.directory.is_replay(record, now):
                self.complaints.note(sender, f"{record.peer} has long since signed a newer record")
        if news:
            self.neighbours.tell(news, but=sender)
            self._changed()

    def _learn(self, record: PeerRecord, rumour: Rumour) -> bool:
        """News never goes back to its own peer, so a twin of that peer is told here."""
        is_news = self.directory.learn(record, rumour, trio.current_time())
        if is_news and record.run:
            for link, run in self.runs_on.items():
                if link.remote == record.peer and run and run.id != record.run.id:
                    link.send(News([rumour]))
        return is_news

    def _hear_of_self(self, record: PeerRecord, rumour: Rumour) -> None:
        other = record.run if record.run and record.run.id != self.own.run.id else None
        if other and must_yield(self.own.run, other, age=rumour.signed.age):
            self.yielded.set()
        elif version_of(record, doubted=rumour.doubted) > version_of(self.own.told):
            self.was_doubted |= rumour.doubted
            if other:
                self.own.displaced = other.id
            self.tell_own(above=record.sequence)

    def lose(self, peer: str, reason: str) -> None:
        """Drops the peer here at once. Elsewhere it stays, if it answers the doubt in time."""
        now, was_live = trio.current_time(), self.directory.is_live(peer)
        if self.directory.lose(peer, now):
            self.neighbours.tell([self.directory.rumour(peer, now)])
        if was_live:
            name = self.directory.record(peer).name
            self._world.log.warning("peer lost", remote=peer, name=name, reason=reason)
            self._changed()

    def lose_unless_linked(self, peer: str, reason: str) -> None:
        """A peer that moved or restarted may already be back, over another connection."""
        if peer not in self.neighbours.peers:
            self.lose(peer, reason)

    def hello(self) -> Hello:
        return Hello(self.own.signed, digests_of(self._versions()))

    def welcome(self, hello: Hello, sender: str) -> Welcome:
        record = self.meet(hello.record, sender)
        versions = self._versions()
        pairs = zip(digests_of(versions), hello.digests, strict=False)
        buckets = [bucket for bucket, (ours, theirs) in enumerate(pairs) if ours != theirs]
        outranked = self.directory.version(sender) > version_of(record)
        yours = self.directory.rumour(sender, trio.current_time()) if outranked else None
        return Welcome(self.own.signed, buckets, in_buckets(versions, buckets), yours)

    def swap_after(self, welcome: Welcome) -> Swap | None:
        """What settles the differences that `welcome` shows, if any remain."""
        theirs, held = welcome.versions, self.directory.version
        peers = in_buckets(self.directory.versions, welcome.buckets) | theirs
        differing = [peer for peer in peers if peer != self._peer and held(peer) != theirs.get(peer)]
        if not differing:
            return None
        return Swap(
            self._newer_than({p: theirs.get(p, -1) for p in differing}), {p: held(p) for p in differing}
        )

    def answer(self, swap: Swap, sender: str) -> News:
        self.hear(swap.rumours, sender)
        return News(self._newer_than(swap.wanted))

    def _newer_than(self, versions: dict[str, int]) -> list[Rumour]:
        return [
            self.directory.rumour(peer, trio.current_time())
            for peer, version in versions.items()
            if self.directory.version(peer) > max(version, -1)
        ]

    def _versions(self) -> dict[str, int]:
        return self.directory.versions | {self._peer: version_of(self.own.told)}

    def _check(self, signed: SignedRecord) -> PeerRecord:
        world = self._world
        return self.directory.recognise(signed) or check_record(signed, self.models, world.network.verify)
