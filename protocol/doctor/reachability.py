"""Findings about who can reach whom."""

from collections import defaultdict
from collections.abc import Iterator

from peerd.protocol.doctor.examination import Dial, contact_of
from peerd.protocol.doctor.findings import Finding, Level, Observations, Visit, listed, named
from peerd.protocol.doctor.status import PeerStatus, Status
from peerd.protocol.membership.contact import short_id
from peerd.protocol.membership.keys import OUTDATED

_HERE = "this machine"
_NEW_INVITE = "Run `swarmctl invite` on a peer of the swarm, and use that invite with --join."
_OPEN_THE_PORT = (
    "let its port through the firewall, and check its --listen and --announce. "
    "Between networks, use an overlay such as WireGuard."
)
_MEND_THE_WAY = f"On that peer's machine, {_OPEN_THE_PORT}"


def _is_wrong_key(dial: Dial) -> bool:
    return "swarm's key" in (dial.failure or "")


def way_in(observed: Observations) -> Iterator[Finding]:
    """This machine's peer, and the peers that the invites or the state folder name."""
    visit, answered = observed.visit, observed.visit.status is not None
    if observed.local_problem:
        level: Level = "warning" if answered else "fault"
        if observed.local_starting:
            fix = "Wait for its `ready` line. If it never comes, read the peer's log."
            yield Finding(level, "local_peer", "This machine's peer runs, but takes no requests yet.", fix)
        else:
            problem, _, fix = observed.local_problem.partition(". ")
            yield Finding(level, "local_peer", f"{problem[0].upper()}{problem[1:]}.", fix or "Use --join.")
    whose = "The invite's peer" if observed.invited else "Peer"
    present = {peer.id for peer in visit.status.peers} if visit.status else set()
    for knock in (knock for knock in visit.knocks if knock.failure and knock.peer not in present):
        level = "warning" if answered else "fault"
        message = f"{whose} {short_id(knock.peer)} cannot be dialled from {_HERE}: {knock.failure}."
        if _is_wrong_key(knock):
            fix = f"The key is another swarm's, or has been replaced. {_NEW_INVITE}"
            yield Finding(level, "wrong_key", message, fix, [knock.peer])
        elif observed.invited or not answered:  # a state folder also remembers peers that left long ago
            fix = f"Start that peer, or use another's invite. If it does run, {_OPEN_THE_PORT}"
            yield Finding(level, "unreachable", message, fix, [knock.peer])
    if visit.failure == OUTDATED:
        yield Finding("fault", "wrong_key", "The swarm has changed its key since this invite.", _NEW_INVITE)
    elif visit.failure and not answered:
        fix = "If it names versions, upgrade the older peerd. Otherwise read that peer's log."
        yield Finding("fault", "unreachable", f"The swarm did not answer: {visit.failure}.", fix)
    elif visit.failure:
        message = f"The peers could not dial each other for this check: {visit.failure}."
        yield Finding("note", "unexamined", message, "Run this again once a peer is ready.")


def between_peers(visit: Visit, status: Status) -> Iterator[Finding]:
    reports = visit.examination.reports if visit.examination else {}
    outcomes: defaultdict[str, dict[str, str | None]] = defaultdict(dict)  # by target, then by dialler
    for dialler, report in reports.items():
        for dial in report.dials:
            outcomes[dial.peer][dialler] = dial.failure
    for dial in [*visit.knocks, *visit.dials]:
        outcomes[dial.peer][_HERE] = dial.failure
    outbound = {peer.id for peer in status.peers if _is_outbound_only(peer, outcomes[peer.id])}
    for peer in status.peers:
        failed = [dialler for dialler, failure in outcomes[peer.id].items() if failure]
        if peer.id in outbound:
            message = f"{_undialled(peer, outcomes[peer.id])} It serves over connections that it opens."
            fix = f"None needed while a peer that it can dial runs. Otherwise {_OPEN_THE_PORT}"
            yield Finding("note", "outbound_only", message, fix, [peer.id])
        elif failed:
            cut_off = [other for other in failed if other in outbound or outcomes[other].get(peer.id)]
            message = _undialled(peer, outcomes[peer.id])
            message += f" There is no way between it and {named(cut_off)}." if cut_off else ""
            yield Finding("fault" if cut_off else "warning", "unreachable", message, _MEND_THE_WAY, [peer.id])
    for peer in (peer for peer in status.gone if peer.state == "silent"):
        yield _silent(peer, outcomes[peer.id], status.self)


def _is_outbound_only(peer: PeerStatus, outcomes: dict[str, str | None]) -> bool:
    from_peers = [failure for dialler, failure in outcomes.items() if dialler != _HERE]
    return not peer.inbound or (bool(from_peers) and all(from_peers) and outcomes.get(_HERE, "") is not None)


def _undialled(peer: PeerStatus, outcomes: dict[str, str | None]) -> str:
    failures = {dialler: failure for dialler, failure in outcomes.items() if failure}
    if not failures:
        return f"{short_id(peer.id)} takes no inbound connections."
    places = listed([dialler if dialler == _HERE else short_id(dialler) for dialler in failures])
    return f"{short_id(peer.id)} cannot be dialled from {places}: {next(iter(failures.values()))}."


def _silent(peer: PeerStatus, outcomes: dict[str, str | None], asked: str) -> Finding:
    message = _undialled(peer, outcomes) if any(outcomes.values()) else f"{short_id(peer.id)} fell silent."
    reaching = [dialler for dialler, failure in outcomes.items() if not failure and dialler != _HERE]
    if reaching and asked not in reaching:
        message += f" It answers {named(reaching)}, but {short_id(asked)} cannot use it."
        return Finding("fault", "unreachable", message, _MEND_THE_WAY, [peer.id])
    message += f" It held blocks {peer.blocks}." if peer.blocks else ""
    fix = "Wake its machine or start it again; it returns with no new invite."
    return Finding("warning", "silent", message, fix, [peer.id])


def refusals(visit: Visit) -> Iterator[Finding]:
    refusers: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for peer, report in visit.examination.reports.items() if visit.examination else ():
        for refusal in report.refusals:
            refusers[refusal.host][peer] = refusal.reason
    for host, reasons in refusers.items():
        message = f"{named(list(reasons))} lately turned away {host}: {next(iter(reasons.values()))}."
        yield Finding("warning", "refused", message, f"If that machine is yours: {_NEW_INVITE}", [*reasons])


def loopback(status: Status) -> Iterator[Finding]:
    addressed = [contact_of(peer) for peer in status.peers if peer.addresses]
    local = [contact.peer for contact in addressed if all(each.is_loopback for each in contact.addresses)]
    fix = "To let other machines in, restart with `--listen 0.0.0.0` and use the new invite."
    if local and len(local) == len(addressed):
        yield Finding("note", "loopback", "The swarm listens only on loopback.", fix, local)
    elif local:
        message = f"Other machines cannot dial {named(local)}, listening only on loopback."
        yield Finding("warning", "loopback", message, fix, local)
