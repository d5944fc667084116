"""Commands that bring missing blocks back, each whole and ready to run. None holds the invite."""

import shlex
from collections.abc import Iterator

import msgspec

from peerd.protocol import version
from peerd.protocol.doctor.findings import is_loopback, model_to_name
from peerd.protocol.doctor.status import PeerStatus, Status
from peerd.protocol.model import Blocks
from peerd.protocol.routes.routing import overlap

_PEERS_NAMED = 3


class Remedy(msgspec.Struct, frozen=True):
    purpose: str  # and where to run it
    command: str


def is_plain(word: str) -> bool:
    """Whether a word that a peer chose is safe to paste. Quotes stop neither control keys nor options."""
    return word.isprintable() and not word.startswith("-")


def command_for(peer: PeerStatus, *words: str) -> str:
    """To be run on that peer's machine."""
    elsewhere = peer.state_dir and is_plain(peer.state_dir)
    return shlex.join([*words, *(["--state-dir", peer.state_dir or ""] if elsewhere else [])])


def remedies(status: Status) -> Iterator[Remedy]:
    """The least effort first. Blocks that a peer is loading need none."""
    ours = status.without_other_models()
    if not (gaps := ours.unclaimed):
        return
    for peer in [peer for peer in ours.peers if peer.state == "paused"][:_PEERS_NAMED]:
        yield Remedy(f"Resume {peer.label}, on its machine", command_for(peer, "swarmctl", "resume"))
    lost = [peer for peer in ours.gone if peer.blocks and any(overlap(peer.blocks, gap) for gap in gaps)]
    for peer in [peer for peer in lost if peer.wire >= version.RETURNING_WIRE][:_PEERS_NAMED]:
        yield Remedy(f"Start {peer.label} again, on its machine", command_for(peer, "peerd"))
    if (model := model_to_name(status)) is None or is_plain(model):
        yield from (_adding(status, model, gap) for gap in gaps)


def _adding(status: Status, model: str | None, gap: Blocks) -> Remedy:
    command = shlex.join(["peerd", *([model] if model else []), "--blocks", str(gap)])
    own = next(peer for peer in status.peers if peer.id == status.self)
    if not is_loopback(own):
        return Remedy(f"Add a peer for blocks {gap}, on another machine of this network", f"{command} --pair")
    invite = command_for(own, "swarmctl", "invite")
    return Remedy(
        f"Add a peer for blocks {gap}, on the machine of {own.label}",
        f'{command} --state-dir "$(mktemp -d)" --join "$({invite})"',
    )
