"""`swarmctl service`."""

import os
import shlex
import sys
from pathlib import Path

import click

from peerd.cli.arguments import Target, target_options
from peerd.cli.terminal import note, print_json
from peerd.daemon.state.folder import StateFolder, is_in_use
from peerd.protocol.errors import InvalidRequest


@click.command()
@click.option("--print", "only_print", is_flag=True, help="Print the unit, without keys, and write nothing.")
@target_options
def service(only_print: bool, join: tuple[str, ...], state_dir: str | None, as_json: bool) -> None:
    """Write the systemd unit or launchd agent that keeps this machine's peer running.

    The peer comes back as it last ran, with this shell's variables for the Hub, caches, proxies and GPUs.
    Nothing is started: the commands for that are printed. A unit that you have edited is never replaced.
    """
    from peerd.cli.service import launchd, systemd
    from peerd.cli.service.job import Job

    folder = Path(os.path.abspath(Target.of(join, state_dir, local_only=True).folder))
    job = Job.of(folder, os.environ)
    _check_has_run(folder)
    unit_for = launchd.unit_for if sys.platform == "darwin" else systemd.unit_for
    if only_print:
        unit = unit_for(job.without_secrets())
        print_json({"file": str(unit.file), "unit": unit.text}) if as_json else print(unit.text, end="")
        if job.secrets:
            note(f"Left out, as secret: {', '.join(job.secrets)}.")
        return
    unit = unit_for(job)
    unit.write()
    make_way = [["swarmctl", "drain", "--state-dir", str(folder)]] if is_in_use(folder) else []
    commands, log = [shlex.join(words) for words in [*make_way, *unit.start]], shlex.join(unit.log)
    if as_json:
        print_json({"file": str(unit.file), "variables": list(job.variables), "start": commands, "log": log})
        return
    print(f"Wrote {unit.file}" + (f", with {', '.join(job.variables)}." if job.variables else "."))
    print("To start the peer now, and from now on:\n", *commands, sep="\n    ")
    print(f"\nIts log: {log}")


def _check_has_run(folder: Path) -> None:
    try:
        has_run = StateFolder(folder).state.swarm is not None
    except OSError as error:
        raise InvalidRequest(f"cannot read the state folder {folder}: {error.strerror}") from None
    if not has_run:
        raise InvalidRequest(
            f"no peer has run in {folder}, and a service starts a peer as it last ran. Start `peerd` by hand "
            "and wait until it is ready, or name its folder with --state-dir."
        )
