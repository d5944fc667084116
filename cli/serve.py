"""Parses `peerd`'s command line and runs the peer until a signal stops it."""

import os
import signal
import sys
import traceback
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO, cast

import click
import trio

from peerd.cli.signals import at_first_signal, soon
from peerd.cli.terminal import complain, progress_bars
from peerd.daemon.open_files import raise_file_limit
from peerd.daemon.recalling import Start, plan_start
from peerd.daemon.settings.peer_settings import OPTIONS, flag_of
from peerd.daemon.spool import Spool
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import ungrouped
from peerd.protocol.version import RELEASE

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_HELP = """Hold some of MODEL's blocks, and serve them with the other peers of a swarm.

MODEL is FILE.gguf, OWNER/REPO:Q4_K_M on the Hugging Face Hub, ollama:NAME[:TAG], or a Hub name or folder with
safetensors. Once the peer serves, it prints `ready INVITE`. The invite lets other peers and clients in, so
treat it as a password. SIGTERM hands its sessions over and stops it; Ctrl-C stops it at once.

\b
On the first machine:
  peerd HuggingFaceTB/SmolLM2-135M-Instruct --listen 0.0.0.0
On each other, which gets the swarm's model and chooses its blocks by itself:
  peerd --join INVITE
On any of them:
  swarmctl chat
To come back later as it last ran, options included:
  peerd
"""
_EPILOG = """Each option can also be a variable (PEERD_MAX_LENGTH=4096) or a line of the config file
(max_length = 4096). Flags beat variables, which beat the file. Without a model or an invite, the
last run's options fill in the rest."""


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
        click.Option(["--forget"], is_flag=True, help="Return to the swarm without the last run's options."),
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
    except SetupError as error:  # in the settings
        complain("peerd", str(error))
        return 2


def _serve(config: str | None, forget: bool, stop_with_stdin: bool, **flags: Any) -> None:
    given = {name: value for name, value in flags.items() if value not in (None, (), False)}
    start = plan_start(given, os.environ, config, forget=forget)
    settings = start.settings
    # Imported late, so that `--help` and mistakes in the settings need not wait for them.
    from peerd.daemon.logs import configure_logging, make_logger, spool_for

    raise_file_limit()
    configure_logging(settings.log_level, settings.log_format)
    log = make_logger(settings.log_level, settings.log_format)
    # Both streams are replaced, so that no library's warning can hold the loop up either.
    with (
        spool_for(sys.stderr, settings.log_format) as errors,
        spool_for(sys.stdout, settings.log_format) as output,
        redirect_stderr(cast(TextIO, errors)),
        redirect_stdout(cast(TextIO, output)),
    ):
        try:
            start.log_recalled(log)
            with ungrouped():
                return trio.run(_run, start, stop_with_stdin, log, errors)
        except SetupError as error:
            if settings.log_format == "text":
                complain("peerd", str(error))
            else:
                log.error("cannot serve", reason=str(error))
        except Exception:
            traceback.print_exc()  # the interpreter would wait for a reader, and never exit
    raise click.exceptions.Exit(1)


async def _run(start: Start, stop_with_stdin: bool, log: "FilteringBoundLogger", errors: Spool) -> None:
    from peerd.daemon.peer import Ready, serve_peer

    settings = start.settings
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
        errors.wait_written()
        os._exit(1)

    async def announce(ready: Ready) -> None:
        await trio.to_thread.run_sync(start.remember, log)
        await trio.to_thread.run_sync(errors.wait_written)  # the start's log comes first
        print("ready", ready.invite)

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
                await serve_peer(
                    settings, progress, log, lambda up: nursery.start_soon(announce, up), drain, stop.set
                )
            nursery.cancel_scope.cancel()


def _no_progress(label: str, done: int, total: int) -> None:
    """Among JSON logs there is no place for it; `swarmctl status` shows it."""
