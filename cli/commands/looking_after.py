"""`swarmctl`'s commands that look after the peer on this machine."""

import os
import shlex
import time
from pathlib import Path
from typing import Any, cast

import click

from peerd.cli.arguments import Target, revision_option, target_options
from peerd.cli.terminal import harmless, note, print_json
from peerd.daemon.admin.commands import WITH_NAME, Handover, Serving, Stopped, ask_peer
from peerd.daemon.settings.peer_settings import default_state_dir
from peerd.daemon.state.folder import is_in_use
from peerd.protocol.errors import InvalidRequest, Unreachable
from peerd.protocol.membership.naming import label_of
from peerd.protocol.model import Blocks

Join = tuple[str, ...]

_STOP_SECONDS = 60


@click.command()
@click.argument("session", metavar="ID")
@target_options
def cancel(session: str, join: Join, state_dir: str | None, as_json: bool) -> None:
    """End a session of this machine's peer, and wait until its legs have closed.

    ID is as `sessions` or the page shows it.
    """
    if not session.isprintable():
        raise InvalidRequest("that is not a session's id; `swarmctl sessions` lists them")
    session = ask_peer(Target.of(join, state_dir, local_only=True).folder, "cancel", str, session[:100])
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
    """Stop this machine's peer now, and wait until it has. `drain` is gentler."""
    folder = Target.of(join, state_dir, local_only=True).folder
    reply: Stopped | str = ask_peer(folder, "stop", cast(Any, Stopped | str), WITH_NAME)
    stopped = Stopped(reply) if isinstance(reply, str) else reply
    _wait_until_stopped(folder)
    if as_json:
        print_json({"stopped": stopped.peer, "name": stopped.name})
    else:
        print("stopped", label_of(stopped.peer, stopped.name))


@click.command()
@target_options
def drain(join: Join, state_dir: str | None, as_json: bool) -> None:
    """Hand this machine's sessions to other peers, then stop its peer.

    Sessions that nobody can take over get a short time to finish.
    """
    folder = Target.of(join, state_dir, local_only=True).folder
    handover = ask_peer(folder, "drain", Handover, show=note)
    _wait_until_stopped(folder)
    _report("drained", handover, as_json)


@click.command()
@target_options
def pause(join: Join, state_dir: str | None, as_json: bool) -> None:
    """Hand sessions over, and give this machine's memory back until `resume`."""
    folder = Target.of(join, state_dir, local_only=True).folder
    _report("paused", ask_peer(folder, "pause", Handover, show=note), as_json)
    where = [] if folder == default_state_dir() else ["--state-dir", str(folder)]
    note(f"`{shlex.join(['swarmctl', 'resume', *where])}` returns to the same blocks.")


@click.command()
@target_options
def resume(join: Join, state_dir: str | None, as_json: bool) -> None:
    """Load the blocks that this machine held before `pause`, and wait until it serves them."""
    blocks = ask_peer(Target.of(join, state_dir, local_only=True).folder, "resume", Blocks, show=note)
    print_json({"resumed": blocks}) if as_json else print(f"serving blocks {blocks}")


@click.command()
@click.argument("model")
@target_options
@revision_option
def serve(model: str, join: Join, state_dir: str | None, as_json: bool) -> None:
    """Make MODEL the swarm's default, and move the peers that follow the swarm to it.

    MODEL is one of the swarm's, or is named as for peerd. Followers are the peers that were started
    without a model. Running requests end first, and new ones wait. After Ctrl-C the move goes on.
    """
    folder = Target.of(join, state_dir, local_only=True).folder
    if model.startswith((".", "~")) or os.path.exists(model):  # the peer runs in another folder
        model = os.path.abspath(os.path.expanduser(model))
    serving = ask_peer(folder, "serve", Serving, model, show=note)
    print_json(serving) if as_json else print(harmless(f"serving {serving.model}"))


def _wait_until_stopped(folder: Path) -> None:
    give_up = time.monotonic() + _STOP_SECONDS
    while is_in_use(folder):
        if time.monotonic() > give_up:
            raise Unreachable(f"the peer is still stopping after {_STOP_SECONDS} s; see its log")
        time.sleep(0.02)


def _report(verb: str, handover: Handover, as_json: bool) -> None:
    if as_json:
        print_json({verb: handover.peer, "name": handover.name, "complete": handover.complete})
    else:
        label = label_of(handover.peer, handover.name)
        print(verb, label + ("" if handover.complete else "; some sessions had not finished"))


COMMANDS = [cancel, invite, stop, drain, pause, resume, serve]
