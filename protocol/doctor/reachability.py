"""Findings about who can reach whom."""

from collections import defaultdict
from collections.abc import Iterator

from peerd.protocol.doctor.examination import Dial
from peerd.protocol.doctor.findings import Finding, Level, Observations, Visit, is_loopback, listed, named
from peerd.protocol.doctor.status import PeerStatus, Status
from peerd.protocol.membership.contact import short_id
from peerd.protocol.membership.keys import OUTDATED

_HERE = "this machine"
_NEW_INVITE = "Run `swarmctl invite` on a peer of the swarm, and use that invite with --join."
_OPEN_THE_PORT = (
    "let its port through the firewall, and check its --listen and --announce. "
    "Between networks, use an overlay such as WireGuard."
)
_LISTEN_WIDER = "restart it with `--listen 0.0.0.0`."


def _is_wrong_key(dial: Dial) -> bool:
    return "swarm's key" in (dial.failure or "")


def _opening(peer: PeerStatus) -> str:
    """No firewall rule helps a peer that listens on loopback."""
    return _LISTEN_WIDER if is_loopback(peer) else _OPEN_THE_PORT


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
        label = visit.status.label(knock.peer) if visit.status else short_id(knock.peer)
        message = f"{whose} {label} cannot be dialled from {_HERE}: {knock.failure}."
        if answered and knock.peer in observed.standbys:
            continue  # an invite outlives the members that it names
        if _is_wrong_key(knock):
            fix = f"The key is another swarm's, or has been replaced. {_NEW_INVITE}"
            yield Finding(level, "wrong_key", message, fix, [knock.peer])
        elif observed.invited or not answered:  # a state folder also remembers peers that left long ago
            other = ", or use the invite of one that runs" if observed.invited else ""
            local = knock.peer in observed.on_loopback
            mending = f" on another machine, {_LISTEN_WIDER}" if local else f", {_OPEN_THE_PORT}"
            fix = f"Start that peer{other}. If it does run{mending}"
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
            message = f"{_undialled(peer, outcomes[peer.id], status)} It serves over connections it opens."
            fix = f"None needed while a peer that it can dial runs. Otherwise {_opening(peer)}"
            yield Finding("note", "outbound_only", message, fix, [peer.id])
        elif failed:
            cut_off = [other for other in failed if other in outbound or outcomes[other].get(peer.id)]
            message = _undialled(peer, outcomes[peer.id], status)
            message += f" There is no way between it and {named(status, cut_off)}." if cut_off else ""
            fix = f"On that peer's machine, {_opening(peer)}"
            yield Finding("fault" if cut_off else "warning", "unreachable", message, fix, [peer.id])
    for peer in (peer for peer in status.gone if peer.state == "silent"):
        yield _silent(peer, outcomes[peer.id], status)


def _is_outbound_only(peer: PeerStatus, outcomes: dict[str, str | None]) -> bool:
    from_peers = [failure for dialler, failure in outcomes.items() if dialler != _HERE]
    return not peer.inbound or (bool(from_peers) and all(from_peers) and outcomes.get(_HERE, "") is not None)


def _undialled(peer: PeerStatus, outcomes: dict[str, str | None], status: Status) -> str:
    failures = {dialler: failure for dialler, failure in outcomes.items() if failure}
    if not failures:
        return f"{peer.label} takes no inbound connections."
    places = listed([dialler if dialler == _HERE else status.label(dialler) for dialler in failures])
    return f"{peer.label} cannot be dialled from {places}: {next(iter(failures.values()))}."


def _silent(peer: PeerStatus, outcomes: dict[str, str | None], status: Status) -> Finding:
    message = _undialled(peer, outcomes, status) if any(outcomes.values()) else f"{peer.label} fell silent."
    reaching = [dialler for dialler, failure in outcomes.items() if not failure and dialler != _HERE]
    if reaching and status.self not in reaching:
        message += f" It answers {named(status, reaching)}, but {status.label(status.self)} cannot use it."
        return Finding("fault", "unreachable", message, f"On its machine, {_opening(peer)}", [peer.id])
    message += f" It held blocks {peer.blocks}." if peer.blocks else ""
    fix = "Wake its machine, or run `peerd` there again; it needs no new invite."
    return Finding("warning", "silent", message, fix, [peer.id])


def refusals(visit: Visit, status: Status) -> Iterator[Finding]:
    refusers: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for peer, report in visit.examination.reports.items() if visit.examination else ():
        for refusal in report.refusals:
            refusers[refusal.host][peer] = refusal.reason
    for host, reasons in refusers.items():
        message = f"{named(status, list(reasons))} lately turned away {host}: {next(iter(reasons.values()))}."
        yield Finding("warning", "refused", message, f"If that machine is yours: {_NEW_INVITE}", [*reasons])


def loopback(status: Status) -> Iterator[Finding]:
    addressed = [peer for peer in status.peers if peer.addresses]
    local = [peer.id for peer in addressed if is_loopback(peer)]
    fix = "To let other machines in, restart with `--listen 0.0.0.0` and use the new invite."
    if local and len(local) == len(addressed):
        yield Finding("note", "loopback", "The swarm listens only on loopback.", fix, local)
    elif local:
        message = f"Other machines cannot dial {named(status, local)}, listening only on loopback."
        yield Finding("warning", "loopback", message, fix, local)
