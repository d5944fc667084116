"""The commands that say how a swarm is doing. Each imports what it needs as it runs."""

from dataclasses import replace

import click

from peerd.cli.arguments import Target, checked_options, model_option, revision_option, target_options
from peerd.cli.connecting import with_swarm
from peerd.cli.terminal import print_json
from peerd.daemon.admin.commands import ask_peer
from peerd.protocol.doctor.status import Status


@click.command()
@click.option("--watch", is_flag=True, help="Stay live until Ctrl-C.")
@model_option
@target_options
def status(
    watch: bool, model: str | None, join: tuple[str, ...], state_dir: str | None, as_json: bool
) -> None:
    """Show who holds which blocks, with each peer's state, speed, sessions and cache."""
    target = Target.of(join, state_dir)
    if watch:
        from peerd.cli.commands import watching

        watching.watch(target, model, as_json=as_json)
    if target.invites:
        report = with_swarm(target.invites, lambda swarm: swarm.status(model))
    else:
        report = ask_peer(target.folder, "status", Status, model or "")
    if as_json:
        print_json(report)
    else:
        from peerd.cli.tables import print_status

        print_status(report)


@click.command()
@click.argument("model", required=False)
@target_options
@revision_option
def doctor(model: str | None, join: tuple[str, ...], state_dir: str | None, as_json: bool) -> None:
    """Check this machine and the swarm, and say how to fix what is wrong.

    With MODEL, named as for peerd, also check that it is the swarm's. The exit status is 1 if a fault
    is found; warnings and notes leave it 0.
    """
    from peerd.cli.commands.doctor import doctor

    # Here both make sense: the folder's peer is compared with the invite's swarm.
    target = Target.of((), state_dir)
    if not doctor(replace(target, invites=list(join)) if join else target, model, as_json=as_json):
        raise click.exceptions.Exit(1)


@click.command()
@click.option("--seed", type=int, default=0, metavar="N", help="The request's seed. Default: 0.")
@click.option("--timeout", type=float, default=300, metavar="SECONDS", help="For each run. Default: 300.")
@target_options
def drill(seed: int, timeout: float, join: tuple[str, ...], state_dir: str | None, as_json: bool) -> None:
    """Rehearse failures: cut each leg of a seeded request in turn. No other session is touched.

    The exit status is 1 if a leg has no spare, a run fails, or tokens differ that should not.
    """
    checked_options({"seed": seed, "timeout": timeout})
    from peerd.cli.commands.drill import drill

    invites = Target.of(join, state_dir).find_invites()
    if not with_swarm(invites, lambda swarm: drill(swarm, seed, timeout, as_json=as_json)):
        raise click.exceptions.Exit(1)


COMMANDS = [status, doctor, drill]
