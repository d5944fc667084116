"""From what `swarmctl doctor` observed to its findings, the gravest first."""

from collections.abc import Iterator
from typing import get_args

from humanfriendly import format_size

from peerd.protocol.doctor import reachability
from peerd.protocol.doctor.examination import Examination
from peerd.protocol.doctor.findings import Finding, Level, Machine, Observations, joining, listed, named
from peerd.protocol.doctor.health import lacking_memory, slowest_stage
from peerd.protocol.doctor.remedies import command_for
from peerd.protocol.doctor.status import Status
from peerd.protocol.membership.records import Claim
from peerd.protocol.model import Manifest
from peerd.protocol.routes.routing import overlap
from peerd.protocol.version import RELEASE
from peerd.protocol.weight_formats import QUANTIZED, WEIGHT_FORMATS

_SHORT_CONTEXT = 0.25  # of the model's
_SHORT_MEMORY = 0.05  # of the machine's
_SWAPPING_BYTES_PER_SECOND = 2**20


def diagnose(observed: Observations) -> list[Finding]:
    visit, status = observed.visit, observed.visit.status
    findings = [*reachability.way_in(observed), *_models(observed)]
    shortage = _shortage(observed.machine)
    if status:
        default = status.without_other_models()
        lacking = _lacking_memory(default, visit.examination)
        findings += [
            *coverage(default, short_of_memory=bool(lacking)),
            *_adapters(default),
            *_memory(default, lacking, pressed_here=bool(shortage)),
            *reachability.between_peers(visit, status),
            *reachability.refusals(visit, status),
            *spares(default),
            *_versions(status),
            *_unused_gpus(status, visit.examination),
            *_slow_paths(status),
            *reachability.loopback(status),
            *_slowest_hop(visit.examination),
        ]
    if shortage:
        wanted = any(finding.check in ("memory", "context") for finding in findings)
        fix = "Close other programs" + ("." if wanted else ", or give this machine's peer a lower --memory.")
        findings.append(Finding("warning", "memory", shortage, fix))
    findings += _kernel(observed.machine)
    return sorted(findings, key=lambda finding: get_args(Level).index(finding.level))


def _models(observed: Observations) -> Iterator[Finding]:
    served = observed.visit.manifest or (None if observed.invited else observed.remembered)
    digests = {manifest.digest for manifest in (served, *observed.visit.others) if manifest}
    if served and observed.given and observed.given.digest not in digests:
        fix = "Join without a model to get the swarm's, or with --new-model to serve this one beside it."
        yield Finding("fault", "wrong_model", _difference("the model given is", observed.given, served), fix)
    move = "To move its peer here, restart it with `peerd --join` and this invite, naming no model."
    if served and observed.remembered and observed.remembered.digest not in digests:
        message = _difference("this machine's state folder remembers", observed.remembered, served)
        fix = move if observed.other_key else "Start this machine's peer, to serve that model again."
        yield Finding("warning", "wrong_model", message, fix)
    elif observed.other_key:
        message = "This machine's state folder holds the key of another swarm than the invite's."
        yield Finding("warning", "wrong_key", message, move)


def _difference(whose: str, other: Manifest, served: Manifest) -> str:
    files = sorted({file for file, _ in other.files.items() ^ served.files.items()})
    return f"The swarm runs {served}, but {whose} {other}. They differ in {listed(files)}."


def _loading_words(label: str, claim: Claim) -> str:
    stage = claim.stage[:1].lower() + claim.stage[1:]
    progress = f"{stage} {claim.done / claim.total:.0%}".strip() if claim.total else stage
    return f"{label} is loading blocks {claim.blocks}" + (f" ({progress})." if progress else ".")


def coverage(status: Status, *, short_of_memory: bool = False) -> Iterator[Finding]:
    for peer in status.peers:
        if claim := peer.loading:
            message = _loading_words(peer.label, claim)
            if any(overlap(gap, claim.blocks) for gap in status.missing):
                yield Finding("fault", "loading", message, "Requests wait for it.", [peer.id])
            else:
                yield Finding("note", "loading", message, "The swarm need not wait.", [peer.id])
    paused: dict[str, list[str]] = {}  # by the command that resumes them
    for peer in status.peers:
        if peer.state == "paused":
            paused.setdefault(command_for(peer, "swarmctl", "resume"), []).append(peer.id)
    starting = [peer.id for peer in status.peers if peer.state == "starting"]
    for gap in status.unclaimed:
        ways = [f"wait for {named(status, starting)} to start"] if starting else []
        ways += [f"run `{command}` at {named(status, peers, 'or')}" for command, peers in paused.items()]
        if lost := [peer.id for peer in status.gone if peer.blocks and peer.blocks.covers(gap)]:
            ways.append(f"bring back {named(status, lost, 'or')}")
        adding = f"add a peer with {joining(status, '--blocks', str(gap))}"
        fix = ", or ".join([*ways, "add the memory that the peers lack" if short_of_memory else adding]) + "."
        leaving = [peer.id for peer in status.peers if peer.blocks and overlap(peer.blocks, gap)]
        when = f" once {named(status, leaving)} has drained" if leaving else ""
        message = f"Nobody holds blocks {gap}{when}."
        yield Finding("fault", "missing_blocks", message, fix[0].upper() + fix[1:], leaving)


def _adapters(status: Status) -> Iterator[Finding]:
    for name in sorted({adapter.name for adapter in status.adapters}):
        versions = [adapter for adapter in status.adapters if adapter.name == name]
        peers = [peer for adapter in versions for peer in adapter.peers]
        if versions[1:]:
            message = f"Peers serve different files as adapter {name}, so its requests are refused."
            fix = "Restart them with the same files, or with different names; `swarmctl status` lists them."
            yield Finding("warning", "adapter", message, fix, peers)
        elif status.ready and (missing := versions[0].missing):  # else the gap itself is the finding
            message = f"Nobody holds blocks {listed([str(gap) for gap in missing])} with adapter {name}."
            like = named(status, peers)
            fix = f"Restart their holders with the model's name, and `--adapter {name}=` the files of {like}."
            yield Finding("warning", "adapter", message, fix, peers)


def spares(status: Status) -> Iterator[Finding]:
    if status.single_losses:
        message = f"Losing {named(status, status.single_losses, 'or')} would stop the swarm."
        if status.peers[1:]:
            message += " Peers that choose their own blocks would move into the gap, if they have the memory."
        dialable = sum(peer.inbound for peer in status.peers) > 1 or len(status.peers) == 1
        fix = f"Add a spare{'' if dialable else ' that others can dial'} with {joining(status)}."
        yield Finding("warning", "single_loss", message, fix, status.single_losses)


def _smaller_weights(status: Status) -> str:
    holders = [peer for peer in status.peers if peer.quantization]
    if any(peer.quantization not in WEIGHT_FORMATS for peer in holders):
        return "a smaller GGUF file"
    order = list(WEIGHT_FORMATS)  # from the most exact
    largest = min((order.index(peer.quantization or "none") for peer in holders), default=0)
    smaller = [name for name in order[largest + 1 :] if name in QUANTIZED]
    if not smaller or any(peer.path != "native" for peer in holders):  # only the kernel rounds weights
        return "a smaller model"
    return f"`--quantize {'` or `'.join(smaller)}`"


def _lacking_memory(status: Status, examination: Examination | None) -> int:
    awaited = any(peer.state in ("paused", "starting") for peer in status.peers)  # their memory is unknown
    live = examination.live if examination and status.unclaimed and not awaited else []
    return lacking_memory(live, status.context)


def _memory(status: Status, lacking: int, *, pressed_here: bool) -> Iterator[Finding]:
    peers = "the peers of other machines" if pressed_here else "the peers"
    if lacking:
        step = 10 ** max(len(str(lacking)) - 2, 0)
        size = format_size(-(-lacking // step) * step)  # never rounded down, so that it can be typed
        fix = (
            f"Raise --memory on {peers}, use {_smaller_weights(status)}, or add a peer with "
            f"{joining(status, '--memory', size.replace(' ', ''))}. `swarmctl plan` shows what fits."
        )
        yield Finding("fault", "memory", f"The peers have too little memory, by about {size}.", fix)
    if status.ready and status.usable_context < _SHORT_CONTEXT * status.context:
        message = f"A session can hold {status.usable_context:,} tokens, of the model's {status.context:,}."
        capped = [peer.id for peer in status.peers if peer.max_length == status.usable_context]
        fix = f"Raise --memory or --attn-cache-size on {peers}, add one, or use {_smaller_weights(status)}."
        fix = f"Raise --max-length on {named(status, capped)}." if capped else fix
        yield Finding("warning" if status.usable_context else "fault", "context", message, fix, capped)


def _versions(status: Status) -> Iterator[Finding]:
    releases: dict[str, list[str]] = {}
    for peer in status.peers:
        releases.setdefault(peer.version, []).append(peer.label)
    releases.setdefault(RELEASE, []).insert(0, "this machine")
    if len(releases) > 1:
        uses = "; ".join(f"{release} on {listed(names)}" for release, names in sorted(releases.items()))
        fix = "Upgrade the older ones, one at a time: `swarmctl drain`, install, start."
        yield Finding("warning", "version", f"Releases are mixed: {uses}.", fix)


def _unused_gpus(status: Status, examination: Examination | None) -> Iterator[Finding]:
    for peer, report in sorted(examination.reports.items()) if examination else ():
        for gpu in report.unused_gpus:
            message = f"{status.label(peer)} leaves its {gpu.name} GPU unused: {gpu.reason}."
            yield Finding("note", "gpu", message, f"{gpu.fix} Then restart that peer.", [peer])


def _slow_paths(status: Status) -> Iterator[Finding]:
    if slow := [peer.id for peer in status.peers if peer.path not in (None, "native")]:
        where = named(status, slow)
        message = f"The native kernel is not in use on {where}, so a failover may change an answer."
        fix = "None on a GPU. On a CPU, the peer's log says why it chose its engine."
        yield Finding("note", "kernel", message, fix, slow)


def _slowest_hop(examination: Examination | None) -> Iterator[Finding]:
    if not examination:
        return
    status = examination.status
    if slowest := slowest_stage(examination.live, status.self, status.blocks):
        peer, blocks, receiver = slowest.peer, slowest.blocks, slowest.receiver
        times = f"{slowest.seconds * 1000:.1f} of a token's {slowest.token_seconds * 1000:.1f} ms"
        if receiver:
            link = f"from {status.label(peer)} to {status.label(receiver)}"
            message = f"The slowest hop is the link {link}: {times}."
            fix = "If those two are not on one wired network, put them on one."
            yield Finding("note", "slowest_hop", message, fix, [peer, receiver])
        else:
            message = f"The slowest hop is blocks {blocks} on {status.label(peer)}: {times}."
            fix = f"For more speed, use {_smaller_weights(status)}, or give those blocks to a faster machine."
            yield Finding("note", "slowest_hop", message, fix, [peer])


def _shortage(machine: Machine) -> str | None:
    if machine.swapped_in_per_second > _SWAPPING_BYTES_PER_SECOND:
        return f"This machine is swapping, at {format_size(int(machine.swapped_in_per_second))} a second."
    if machine.available_bytes < _SHORT_MEMORY * machine.memory_bytes:
        free, whole = format_size(machine.available_bytes), format_size(machine.memory_bytes)
        return f"This machine has only {free} of its {whole} free."
    return None


def _kernel(machine: Machine) -> Iterator[Finding]:
    if machine.kernel_problem:
        problem, _, way_out = machine.kernel_problem.partition("; ")
        yield Finding("warning", "kernel", f"On this machine, {problem}.", f"To use it, {way_out}.")
