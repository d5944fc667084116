"""`swarmctl approve`."""

import click

from peerd.cli.arguments import Target, target_options
from peerd.cli.terminal import harmless, print_json
from peerd.daemon.admin.commands import SOCKET_NAME, ask_peer
from peerd.daemon.state.folder import is_in_use
from peerd.protocol.errors import Unreachable
from peerd.protocol.membership.pairing_code import parse_code


@click.command()
@click.argument("words", metavar="CODE", nargs=-1, required=True)
@target_options
def approve(words: tuple[str, ...], join: tuple[str, ...], state_dir: str | None, as_json: bool) -> None:
    """Let in the machine on this LAN whose `peerd --pair` shows CODE.

    It gets the swarm's key, so approve only a code that you have read on a machine that you trust.
    """
    code = parse_code(" ".join(words))
    folder = Target.of(join, state_dir, local_only=True).folder
    if is_in_use(folder) and not (folder / SOCKET_NAME).exists():
        raise Unreachable(
            "this machine's peer is not serving yet. Approve on a member of the swarm, not on the machine "
            "that shows the code."
        )
    name = ask_peer(folder, "approve", str, code)
    print_json({"approved": name}) if as_json else print(harmless(f"approved {name}"))
