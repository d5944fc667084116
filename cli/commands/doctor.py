"""`swarmctl doctor`: gathers its observations, and prints the findings."""

import textwrap
from contextlib import suppress

import trio
from humanfriendly.text import pluralize
from msgspec.structs import replace
from rich.text import Text

from peerd.cli.arguments import Target
from peerd.cli.signals import interruptible
from peerd.cli.tables import headline
from peerd.cli.terminal import Interrupted, console, harmless, print_json, progress_bars
from peerd.client.swarm import open_network
from peerd.client.visit import visit_swarm
from peerd.daemon.admin.commands import ask_peer
from peerd.daemon.state.checkup import look_at_machine, manifest_of, remembered_swarm
from peerd.daemon.state.folder import is_in_use
from peerd.protocol.doctor.diagnosis import diagnose
from peerd.protocol.doctor.findings import Finding, Observations, Visit
from peerd.protocol.doctor.status import Status
from peerd.protocol.errors import InvalidRequest, SetupError, SwarmError
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.invite import contacts_in, parse_invites

_STYLES = {"fault": "bold red", "warning": "yellow", "note": "cyan", "fix": "dim"}
_MARGIN = 8


def doctor(target: Target, model: str | None, *, as_json: bool) -> bool:
    """Returns whether the swarm is free of faults."""
    observed = _gather(target, model)
    findings = diagnose(observed)
    ok = all(finding.level != "fault" for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": findings, "status": observed.visit.status})
    else:
        _print_findings(findings, observed.visit.status)
    return ok


def _gather(target: Target, model: str | None) -> Observations:
    invites = parse_invites(target.invites) if target.invites else []
    try:
        with progress_bars() as progress:
            given = None if model is None else manifest_of(model, progress)
    except SetupError as error:
        raise InvalidRequest(str(error)) from None
    problem = remembered = None
    try:
        invites = invites or parse_invites([ask_peer(target.folder, "invite", str)])
    except SwarmError as error:
        problem = error.message
    try:
        remembered = remembered_swarm(target.folder)
    except SetupError as error:
        problem = str(error)
    key = invites[0].key if invites else remembered.key if remembered else None
    issuers = [invite.contact for invite in invites]
    contacts = (
        contacts_in(invites) if target.invites else [*issuers, *(remembered.contacts if remembered else ())]
    )
    visit = trio.run(_visit, key, contacts) if key else Visit()
    starting = not invites and is_in_use(target.folder)
    if not target.invites and visit.status is None:
        with suppress(SwarmError):  # a peer gives its status before it gives an invite
            visit = replace(visit, status=ask_peer(target.folder, "status", Status))
    return Observations(
        look_at_machine(),
        visit,
        invited=bool(target.invites),
        local_problem=problem,
        local_starting=starting,
        remembered=remembered.manifest if remembered else None,
        other_key=remembered is not None and key not in remembered.keys.known,
        given=given,
        standbys=frozenset(contact.peer for contact in contacts) - {issuer.peer for issuer in issuers},
        on_loopback=frozenset(contact.peer for contact in contacts if contact.is_loopback),
    )


async def _visit(key: bytes, contacts: list[Contact]) -> Visit:
    with interruptible():
        async with open_network(key) as network:
            return await visit_swarm(network, contacts)
    raise Interrupted


def _print_findings(findings: list[Finding], status: Status | None) -> None:
    if status:
        console().print(headline(status), soft_wrap=True)
    for finding in findings:
        console().print()
        _print_labelled(finding.level, finding.message)
        _print_labelled("fix", finding.fix)
    faults = sum(finding.level == "fault" for finding in findings)
    verdict = (
        Text(f"{pluralize(faults, 'fault')}.", "bold red") if faults else Text("No faults.", "bold green")
    )
    console().print()
    console().print(verdict)


def _print_labelled(label: str, text: str) -> None:
    """Only a terminal gets wrapped lines, so that a finding can be searched for in a file."""
    lines = [harmless(text)]
    if console().is_terminal:
        width = max(console().width - _MARGIN, _MARGIN)
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    body = f"\n{' ' * _MARGIN}".join(lines)
    console().print(Text.assemble((label.ljust(_MARGIN), _STYLES[label]), body), soft_wrap=True)
