"""Judges the runs of `swarmctl drill`."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from peerd.protocol.doctor.findings import joining
from peerd.protocol.doctor.status import Status
from peerd.protocol.model import Count, Positive
from peerd.protocol.requests.events import RouteLeg


class RehearsedFailure(msgspec.Struct, frozen=True):
    """Only the request that carries it suffers it."""

    block: Count  # the leg that runs this block is cut
    after: Positive  # once the call has generated this many tokens


class Run(NamedTuple):
    tokens: list[int]
    times: list[float]  # of the tokens
    routes: list[tuple[int, list[RouteLeg]]]  # each with the number of tokens that came before it
    error: str | None = None


class Rehearsal(msgspec.Struct, frozen=True):
    """One leg's cut. `shortfall` says how it broke the promise, if it did."""

    peer: str
    start: int
    end: int
    taken_over_by: list[str]
    pause_seconds: float | None
    matched: bool
    match_owed: bool
    shortfall: str | None


class Drill(msgspec.Struct, frozen=True):
    ok: bool
    seed: int
    tokens: int
    seconds_per_token: float  # undisturbed
    legs: list[Rehearsal]
    names: dict[str, str | None] = {}  # of the peers, by id


def judge(calm: Run, run: Run, cut: RehearsedFailure, status: Status) -> Rehearsal:
    """The leg is that of the run's own route, which need not be the undisturbed one's."""
    before = [legs for count, legs in [calm.routes[0], *run.routes] if count < cut.after][-1]
    after = [legs for count, legs in run.routes if count >= cut.after]
    leg = next(leg for leg in before if leg.start <= cut.block < leg.end)
    heirs = [new.peer for new in (after[0] if after else []) if new.start < leg.end and leg.start < new.end]
    pause = run.times[cut.after] - run.times[cut.after - 1] if after and run.times[cut.after :] else None
    matched = run.tokens == calm.tokens
    owed = _same_arithmetic([legs for _, legs in calm.routes + run.routes], status)
    shortfall = None
    if run.error:
        shortfall = f"the request failed: {run.error}"
    elif not after:
        shortfall = "the entry did not cut the leg; upgrade it"
    elif owed and not matched:
        shortfall = "the tokens differ, though the arithmetic is the same; suspect faulty memory, or a bug"
    elif leg.peer in heirs:
        spare = joining(status, "--blocks", f"{leg.start}:{leg.end}")
        shortfall = f"nobody else could take over; add a peer with {spare}"
    others = [peer for peer in dict.fromkeys(heirs) if peer != leg.peer]
    return Rehearsal(leg.peer, leg.start, leg.end, others, pause, matched, owed, shortfall)


def _same_arithmetic(routes: Sequence[Sequence[RouteLeg]], status: Status) -> bool:
    native = {peer.id: peer.precision for peer in status.peers if peer.path == "native"}
    by_block = {
        tuple(native.get(leg.peer) for leg in legs for _ in range(leg.start, leg.end)) for legs in routes
    }
    return len(by_block) == 1 and None not in by_block.pop()
