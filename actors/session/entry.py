"""What the sessions of one model share at an entry: the view of the swarm, whom to avoid, and the queue."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakValueDictionary

import trio

from peerd.actors.session.draft import Draft
from peerd.actors.world import Compilers, Offload, World
from peerd.protocol import limits
from peerd.protocol.engine import Text
from peerd.protocol.membership.hints import adding_a_peer
from peerd.protocol.membership.models import newest_default, seen_from
from peerd.protocol.membership.naming import label_of
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.requests.reports import CallReport
from peerd.protocol.routes import routing
from peerd.protocol.routes.admission import AdmissionQueue, Ticket
from peerd.protocol.routes.forecast import Forecaster
from peerd.protocol.routes.prefixes import Prefixes
from peerd.protocol.routes.routing import Holder, HolderName
from peerd.protocol.wire.links import Link
from peerd.protocol.wire.messages import Probe, Suspect

_PROBE_SECONDS = 0.25
_DRAINING_SECONDS = 3.0  # a span's own word outlasts its repeats, and bridges the gap to its next record

Key = TypeVar("Key")


@dataclass(frozen=True)
class EntrySettings:
    text: Text
    offload: Offload
    max_length: int
    draft: Draft | None = None
    report: Callable[[CallReport], None] = lambda _: None
    compilers: Compilers | None = None  # threads of their own, so that tokenizing never waits for them
    offload_large: Offload | None = None  # few threads, since each takes much memory or holds the GIL


class Entry:
    def __init__(self, world: World, settings: EntrySettings, dht: Link) -> None:
        self.world = world
        self.settings = settings
        self.digest = world.model.manifest.digest
        self.live: list[PeerRecord] = []
        self.names: dict[str, str] = {}  # also of peers that were lost
        self.queue = AdmissionQueue()
        self.legs_on: Counter[str] = Counter()
        self.forecaster = Forecaster(world.network.peer, world.model.blocks, self.legs_on)
        self.prefixes = Prefixes()
        self.warmed = Prefixes()  # those that spares hold
        self._dht = dht
        self._arrivals = 0
        self._hidden: set[str] = set()
        self._avoid_until: dict[str, float] = {}
        self._relay_until: dict[tuple[str, str], float] = {}
        self._relay_windows: WeakValueDictionary[tuple[str, ...], trio.Semaphore] = WeakValueDictionary()
        self._draining_until: dict[HolderName, float] = {}
        self._view_changed = trio.lowlevel.ParkingLot()
        self._queued: dict[Ticket, trio.lowlevel.ParkingLot] = {}

    @property
    def usable(self) -> list[PeerRecord]:
        """Two peers that accept no connections have none to each other."""
        own = self.world.network.peer
        return [r for r in self.live if r.inbound or r.peer == own or own not in self._hidden]

    def see(self, everyone: list[PeerRecord]) -> None:
        live = self.live = seen_from(self.world.model, everyone)
        earlier = self.names if len(self.names) <= 2 * limits.KNOWN_PEERS else {}
        self.names = earlier | {record.peer: record.name for record in live if record.name}
        self._hidden = {record.peer for record in live if not record.inbound}
        self.forecaster.see(live, trio.current_time())
        self._view_changed.unpark_all()
        self.wake_first()

    def label(self, peer: str) -> str:
        return label_of(peer, self.names.get(peer))

    def how_to_join(self, *, with_adapter: bool) -> str:
        default, own = newest_default(self.live), self.world.contact
        named = with_adapter or (default is not None and default.digest != self.digest)
        model = self.world.model.manifest.name if named else None
        return adding_a_peer(self.label(own.peer), model=model, loopback=own.is_loopback)

    async def wait_for_peers(self) -> None:
        """Returns when the view changes, or shortly."""
        self._dht.send(Probe())
        with trio.move_on_after(_PROBE_SECONDS):
            await self._view_changed.park()

    def lose(self, peer: str) -> None:
        """Drops the peer at once. The DHT actor brings it back when it answers."""
        self.live = [record for record in self.live if record.peer != peer]
        self._dht.send(Suspect(peer))
        self.avoid(peer)

    def avoid(self, peer: str) -> None:
        self._avoid_until = _unexpired(self._avoid_until) | {peer: trio.current_time() + limits.AVOID_SECONDS}

    def note_draining(self, holder: Holder) -> None:
        until = trio.current_time() + _DRAINING_SECONDS
        self._draining_until = _unexpired(self._draining_until) | {holder.name: until}

    def staying(self, holders: list[Holder]) -> list[Holder]:
        """Those that are not draining."""
        draining = routing.draining_among(self.live) | _unexpired(self._draining_until).keys()
        return [holder for holder in holders if holder.name not in draining]

    def relay(self, sender: str, receiver: str) -> None:
        until = trio.current_time() + limits.AVOID_SECONDS
        self._relay_until = _unexpired(self._relay_until) | {(sender, receiver): until}

    def relays(self, sender: str, receiver: str) -> bool:
        unconnected = sender != receiver and {sender, receiver} <= self._hidden
        return unconnected or (sender, receiver) in _unexpired(self._relay_until)

    def relay_window(self, receivers: tuple[str, ...]) -> trio.Semaphore:
        """A leg cannot see our link to the next, so the sessions that we relay there share one window."""
        return self._relay_windows.setdefault(receivers, trio.Semaphore(limits.WINDOW_STEPS))

    def penalties(self, busy: Container[str], shunned: str | None = None) -> dict[str, float]:
        avoided = _unexpired(self._avoid_until)
        return {
            peer: (peer in avoided or peer == shunned) * routing.AVOIDED + (peer in busy) * routing.BUSY
            for peer in (record.peer for record in self.live)
        }

    def next_arrival(self) -> int:
        self._arrivals += 1
        return self._arrivals

    async def wait_in_queue(self, ticket: Ticket, retry_seconds: float) -> None:
        """Returns when it is worth trying again. Other entries free room without telling us."""
        self.queue.join(ticket)
        lot = self._queued.setdefault(ticket, trio.lowlevel.ParkingLot())
        with trio.move_on_after(self.world.jitter(retry_seconds)):
            await lot.park()

    def leave_queue(self, ticket: Ticket) -> None:
        if self._queued.pop(ticket, None) is not None:
            self.queue.leave(ticket)
            self.wake_first()

    def wake_first(self) -> None:
        if self.queue.first is not None:
            self._queued[self.queue.first].unpark()


def _unexpired(deadlines: dict[Key, float]) -> dict[Key, float]:
    now = trio.current_time()
    return {key: deadline for key, deadline in deadlines.items() if deadline > now}
