"""`swarmctl remove`."""

import click
import msgspec

from peerd.cli.arguments import Target, target_options
from peerd.cli.terminal import harmless, note, print_json
from peerd.daemon.admin.commands import ask_peer
from peerd.protocol.doctor.status import Status
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.keys import Removal, listed


@click.command()
@click.argument("peer")
@target_options
def remove(peer: str, join: tuple[str, ...], state_dir: str | None, as_json: bool) -> None:
    """Put PEER out of the swarm, and change the swarm's key.

    PEER is a name or an id, as `swarmctl status` shows them, and may be gone. The other members get the
    new key without a pause. Earlier invites stop working, and members that are away will need a new one.
    Exits with 1 if some member has not confirmed the new key.
    """
    if not peer.isprintable():
        raise InvalidRequest("that is not a peer's name or id; `swarmctl status` lists them")
    folder = Target.of(join, state_dir, local_only=True).folder
    removal = ask_peer(folder, "remove", Removal, peer[:100])
    if as_json:
        print_json(msgspec.structs.asdict(removal))
    else:
        _report(removal)
        if missing := ask_peer(folder, "status", Status).unclaimed:
            note(f"Nobody holds blocks {' and '.join(map(str, missing))} now; see `swarmctl doctor`.")
    if removal.awaited:
        raise click.exceptions.Exit(1)


def _report(removal: Removal) -> None:
    print(harmless(f"removed {listed({removal.removed: removal.name})}"))
    note(f"The new key is with {listed(removal.informed)}.")
    if removal.awaited:
        note(
            f"Not yet with {listed(removal.awaited)}, where the old key works until another member gets "
            "through. See `swarmctl doctor`, and the log there."
        )
    if removal.away:
        note(f"Away, and in need of a new invite to return: {listed(removal.away)}.")
    note("Earlier invites no longer work; `swarmctl invite` prints the new one.")


COMMANDS = [remove]
