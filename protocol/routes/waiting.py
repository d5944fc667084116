"""How long a request waits for missing blocks, and what it tells its user."""

from collections.abc import Callable, Sequence

from peerd.protocol import limits
from peerd.protocol.membership.contact import short_id
from peerd.protocol.membership.records import Claim, PeerRecord
from peerd.protocol.model import AdapterId, Blocks
from peerd.protocol.routes.routing import draining_among, holders_of, missing_blocks, overlap


def loading(records: Sequence[PeerRecord], missing: Sequence[Blocks], total: int) -> dict[str, Claim]:
    """The claims on `missing` blocks, by peer. Empty unless they cover them all.

    With no block missing it is room that a request lacks, which any claim may bring.
    """
    claims = {
        record.peer: claim
        for record in records
        if (claim := record.intent.claim) and not (record.intent.paused or record.intent.stopping)
        if not missing or _touches(claim.blocks, missing)
    }
    unclaimed = missing_blocks((claim.blocks for claim in claims.values()), total)
    return {} if any(_touches(gap, missing) for gap in unclaimed) else claims


class Patience:
    """Short while nobody is loading the blocks, and renewed whenever a loader advances."""

    def __init__(self) -> None:
        # So that a peer in a crash loop is no advance.
        self._furthest: dict[tuple[str, Blocks, str], int] = {}
        self._unclaimed = self._stalled = self._awaited = 0.0

    def spend(self, seconds: float, claims: dict[str, Claim], *, arriving: bool = False) -> None:
        """While followers are `arriving` from another model, their claims are still to come."""
        if arriving and not claims:
            self._awaited += seconds
            return
        if not claims:
            self._unclaimed += seconds
            return
        self._unclaimed = 0
        self._stalled += seconds
        for peer, claim in claims.items():
            if claim.done > self._furthest.get(key := (peer, claim.blocks, claim.stage), -1):
                self._furthest[key], self._stalled = claim.done, 0

    @property
    def exhausted(self) -> bool:
        return (
            self._unclaimed >= limits.MISSING_BLOCKS_SECONDS
            or self._stalled >= limits.STALLED_LOADING_SECONDS
            or self._awaited >= limits.ARRIVAL_SECONDS
        )


def why_waiting(
    missing: Sequence[Blocks],
    claims: dict[str, Claim],
    adapter: AdapterId | None = None,
    label: Callable[[str], str] = short_id,
) -> str:
    if claims:
        return ", ".join(_describe(label(peer), claim) for peer, claim in sorted(claims.items()))
    if missing:
        return f"no peer serves blocks {_listed(missing)}" + (f" with adapter {adapter}" if adapter else "")
    return "the peers that had room for this session are gone"


def why_no_route(
    records: Sequence[PeerRecord],
    missing: Sequence[Blocks],
    claims: dict[str, Claim],
    lost: Sequence[str],
    adapter: AdapterId | None,
    label: Callable[[str], str],
    joining: str,
) -> str:
    """`records` are of all live peers with the `adapter`, those that the entry cannot use included.

    `joining` says how a peer for this model is started.
    """
    if not (missing or claims):
        return f"{why_waiting(missing, claims)}; start them again"
    if claims:
        return (
            f"{why_waiting(missing, claims, label=label)}, with no advance for "
            f"{limits.STALLED_LOADING_SECONDS:g} s; look at the log there, or add a peer"
        )
    problem = why_waiting(missing, claims, adapter) + (f" since {label(lost[0])} was lost" if lost else "")
    if paused := [record.label for record in records if record.intent.paused]:
        return f"{problem}; run `swarmctl resume` on {' or '.join(paused)} (paused), or add a peer"
    draining = draining_among(records)
    hidden = {record.peer for record in records if not record.inbound}
    for holder in (holder for holder in holders_of(records) if _touches(holder.span.blocks, missing)):
        if holder.name in draining:
            return f"{problem}; {label(holder.peer)} is draining, so add a peer"
        if holder.peer in hidden:
            return (
                f"{problem}; neither {label(holder.peer)} nor this entry accepts connections, "
                "so enter at a peer that does"
            )
    files = f", giving it the files of {adapter.name} with --adapter" if adapter else ""
    return f"{problem}; add a peer with {joining}{files}"


def _describe(label: str, claim: Claim) -> str:
    share = f" ({min(100, 100 * claim.done // claim.total)}%)" if claim.total else ""
    return f"{label} is loading blocks {claim.blocks}{share}"


def _touches(blocks: Blocks, missing: Sequence[Blocks]) -> bool:
    return any(overlap(blocks, gap) for gap in missing)


def _listed(missing: Sequence[Blocks]) -> str:
    return " and ".join(map(str, missing))
