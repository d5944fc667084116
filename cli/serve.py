"""Parses `peerd`'s command line and runs the peer until a signal stops it."""

import os
import signal
import sys
from contextlib import nullcontext, suppress
from typing import Any

import click
import trio

from peerd.cli.signals import at_first_signal, soon
from peerd.cli.terminal import complain, progress_bars
from peerd.daemon.settings import OPTIONS, Settings, flag_of, load_settings
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import ungrouped
from peerd.protocol.version import RELEASE

_HELP = """Hold some of MODEL's blocks, and serve them with the other peers of a swarm.

MODEL is a Hugging Face name or a folder. Once the peer serves, it prints `ready INVITE`. The invite lets
other peers and clients in, so treat it as a password. SIGTERM hands its sessions over and
stops it; Ctrl-C stops it at once.

\b
On the first machine:
  peerd HuggingFaceTB/SmolLM2-135M-Instruct --listen 0.0.0.0
On each other, which chooses its blocks by itself:
  peerd HuggingFaceTB/SmolLM2-135M-Instruct --join INVITE
On any of them:
  swarmctl chat
"""
_EPILOG = """Each option can also be a variable (PEERD_MAX_LENGTH=4096) or a line of the config file
(max_length = 4096). Flags beat variables, which beat the file."""


def _command() -> click.Command:
    parameters: list[click.Parameter] = [click.Argument(["model"], required=False, metavar="MODEL")]
    for name, option in OPTIONS.items():
        if name != "model":
            kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True}
            parameters.append(
                click.Option([flag_of(name)], help=option.help, multiple=option.repeatable, **kind)
            )
    parameters += [
        click.Option(["--config"], metavar="FILE", help="A TOML file of these options."),
        click.Option(
            ["--stop-with-stdin"], is_flag=True, help="Stop when stdin, a pipe from a parent, closes."
        ),
    ]
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
    command = click.Command("peerd", settings, _serve, parameters, _HELP, _EPILOG)
    return click.version_option(RELEASE)(command)


def run_command(arguments: list[str]) -> int:
    try:
        return _command().main(arguments, "peerd", standalone_mode=False) or 0
    except click.ClickException as error:
        complain("peerd", f"{error.format_message()} See `peerd --help`.")
        return 2
    except _BadSettings as error:
        complain("peerd", str(error))
        return 2
    except SetupError as error:
        complain("peerd", str(error))
        return 1


class _BadSettings(SetupError):
    pass


def _serve(config: str | None, stop_with_stdin: bool, **flags: Any) -> None:
    given = {name: value for name, value in flags.items() if value not in (None, (), False)}
    try:
        settings = load_settings(given, os.environ, config)
    except SetupError as error:
        raise _BadSettings(error) from None
    try:
        with ungrouped():
            trio.run(_run, settings, stop_with_stdin)
    except SetupError as error:
        if settings.log_format == "text":
            raise
        from peerd.daemon.logs import make_logger

        make_logger(settings.log_level, "json").error("cannot serve", reason=str(error))
        raise click.exceptions.Exit(1) from None


async def _run(settings: Settings, stop_with_stdin: bool) -> None:
    # Imported here, so that `--help` and mistakes in the settings need not wait for the engine and libp2p.
    from peerd.daemon.logs import configure_logging, make_logger
    from peerd.daemon.peer import serve_peer

    configure_logging(settings.log_level, settings.log_format)
    log = make_logger(settings.log_level, settings.log_format)
    serving, stop, drain = trio.CancelScope(), trio.Event(), trio.Event()

    async def on_end_of_input() -> None:
        while await trio.to_thread.run_sync(os.read, 0, 4096, abandon_on_cancel=True):
            pass
        stop.set()

    async def stop_when_told() -> None:
        await stop.wait()
        serving.cancel()
        await trio.sleep(limits.STOP_SECONDS)
        log.error("leaving without the engine, whose last call has not returned")
        os._exit(1)

    with (
        at_first_signal([signal.SIGINT], soon(stop.set), for_good=True),
        at_first_signal([signal.SIGTERM], soon(drain.set), for_good=True),
        progress_bars() if settings.log_format == "text" else nullcontext(_no_progress) as progress,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_when_told)
            if stop_with_stdin:
                nursery.start_soon(on_end_of_input)
            with serving:
                await serve_peer(settings, progress, log, lambda up: _announce(up.invite), drain, stop.set)
            nursery.cancel_scope.cancel()


def _no_progress(label: str, done: int, total: int) -> None:
    """Among JSON logs there is no place for it; `swarmctl status` shows it."""


def _announce(invite: str) -> None:
    with suppress(BrokenPipeError):  # whoever started us has gone; `swarmctl invite` still works
        print("ready", invite, file=sys.stdout, flush=True)
