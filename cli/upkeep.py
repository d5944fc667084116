"""`swarmctl`'s commands that look after the peer on this machine."""

import time

import click

from peerd.cli.arguments import Target, target_options
from peerd.cli.terminal import print_json
from peerd.daemon.admin import ask_peer
from peerd.daemon.state import is_in_use
from peerd.protocol.errors import InvalidRequest, Unreachable

Join = tuple[str, ...]

_STOP_SECONDS = 60


@click.command()
@click.argument("session", metavar="ID")
@target_options
def cancel(session: str, join: Join, state_dir: str | None, as_json: bool) -> None:
    """End a session of this machine's peer, and wait until its legs have closed."""
    if not session.isprintable():
        raise InvalidRequest("that is not a session's id; `swarmctl sessions` lists them")
    ask_peer(Target.of(join, state_dir, local_only=True).folder, "cancel", str, session[:100])
    print_json({"cancelled": session}) if as_json else print(f"cancelled {session}")


@click.command()
@target_options
def invite(join: Join, state_dir: str | None, as_json: bool) -> None:
    """Print the invite of this machine's peer. Whoever has it can join and use the swarm."""
    word = ask_peer(Target.of(join, state_dir, local_only=True).folder, "invite", str)
    print_json({"invite": word}) if as_json else print(word)


@click.command()
@target_options
def stop(join: Join, state_dir: str | None, as_json: bool) -> None:
    """Stop this machine's peer in order, and wait until it has."""
    folder = Target.of(join, state_dir, local_only=True).folder
    peer = ask_peer(folder, "stop", str)
    give_up = time.monotonic() + _STOP_SECONDS
    while is_in_use(folder):
        if time.monotonic() > give_up:
            raise Unreachable(f"the peer is still stopping after {_STOP_SECONDS} s; see its log")
        time.sleep(0.02)
    print_json({"stopped": peer}) if as_json else print(f"stopped {peer}")


COMMANDS = [cancel, invite, stop]
