"""This peer's record: what its actors report now, and what it last signed."""

import msgspec
import trio

from peerd.actors.world import World
from peerd.protocol import version
from peerd.protocol.membership.directory import Directory
from peerd.protocol.membership.gossip import is_worth_telling, lifetime_among, useful_round_trips
from peerd.protocol.membership.records import (
    Incarnation,
    Intent,
    ModelsState,
    PeerRecord,
    SignedRecord,
    SpanLoad,
)
from peerd.protocol.membership.signing import sign_record
from peerd.protocol.wire.links import Link
from peerd.protocol.wire.messages import EntryLoad, ModelsReport

_LONGEST_STRIDE = 2**16


class OwnRecord:
    def __init__(self, world: World, directory: Directory) -> None:
        self.inbound = True
        self.round_trips: dict[str, float] = {}
        self._world = world
        self._directory = directory
        self.model = world.model.manifest.digest
        self.models = ModelsState()
        self._reports: dict[Link, SpanLoad | EntryLoad | Intent] = {}  # each lasts as long as its link
        self._last_spans: tuple[SpanLoad, ...] = ()
        self._sequence = 0
        self._run_id = world.random.getrandbits(63)
        self._started_at = trio.current_time()
        self.displaced: int | None = None
        self._useful: dict[str, float] = {}
        self._useful_for: object = None
        self.sign()

    def report(self, link: Link, report: SpanLoad | EntryLoad | Intent) -> None:
        is_new = link not in self._reports
        self._reports[link] = report
        if is_new and isinstance(report, SpanLoad):
            self._last_spans = tuple(SpanLoad(load.span) for load in self._spans())

    def report_models(self, report: ModelsReport) -> None:
        if report.own != self.model:
            self._last_spans = ()
        self.model, self.models = report.own, report.state

    def withdraw(self, link: Link) -> bool:
        return self._reports.pop(link, None) is not None

    def current(self) -> PeerRecord:
        reports, spans, others = self._reports.values(), self._spans(), self._directory.live
        entries = [report.sessions for report in reports if isinstance(report, EntryLoad)]
        return PeerRecord(
            contact=self._world.contact,
            sequence=self._sequence,
            model=self.model,
            release=version.RELEASE,
            lifetime=lifetime_among(len(others) + 1),
            spans=spans,
            sessions=sum(entries) if entries else None,
            tasks=trio.lowlevel.current_statistics().tasks_living,
            wire=version.WIRE,
            intent=next((report for report in reports if isinstance(report, Intent)), Intent()),
            inbound=self.inbound,
            round_trips=self._useful_round_trips(spans, others),
            models=self.models,
            name=self._world.name,
            key_mark=self._world.network.keyring.keys.mark,
            received_weight_bytes=self._world.received_weight_bytes(),
            state_dir=self._world.state_dir,
        )

    @property
    def run(self) -> Incarnation:
        return Incarnation(self._run_id, trio.current_time() - self._started_at, self.displaced)

    @property
    def signed(self) -> SignedRecord:
        return msgspec.structs.replace(self._signed, age=trio.current_time() - self._signed_at)

    @property
    def is_outdated(self) -> bool:
        peers = len(self._directory.live) + 1
        return is_worth_telling(self.told, self.current(), age=self.signed.age, peers=peers)

    def sign(self, *, above: int = 0, leaving: bool = False) -> None:
        """A restarted peer learns its old sequence number from others, so it need not be stored.

        The strides are random so that two runs do not give one number to different records.
        """
        self._sequence = max(self._sequence, above) + self._world.random.randint(1, _LONGEST_STRIDE)
        self.told = msgspec.structs.replace(self.current(), run=self.run)
        if leaving:  # its spans have stopped by now, but `status` should say what went with it
            self.told = msgspec.structs.replace(self.told, leaving=True, spans=self._last_spans)
        self._signed = sign_record(self.told, self._world.network.sign)
        self._signed_at = trio.current_time()

    def _useful_round_trips(self, spans: tuple[SpanLoad, ...], others: list[PeerRecord]) -> dict[str, float]:
        inputs = [load.span for load in spans], self._directory.revision, self.round_trips.copy()
        if inputs != self._useful_for:
            self._useful, self._useful_for = useful_round_trips(spans, others, self.round_trips), inputs
        return self._useful

    def _spans(self) -> tuple[SpanLoad, ...]:
        return tuple(report for report in self._reports.values() if isinstance(report, SpanLoad))
