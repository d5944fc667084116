"""The options that `swarmctl`'s commands share."""

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from peerd.daemon.admin.commands import ask_peer
from peerd.daemon.settings.decoding import decode_text
from peerd.daemon.settings.peer_settings import config_file, default_state_dir, read_config
from peerd.daemon.settings.values import at_revision, split_invites
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, SetupError, TooLong
from peerd.protocol.requests.options import OptionArguments, check_options

Command = TypeVar("Command", bound=Callable[..., Any])

_CONFIG = "peerd.config"  # in click's context, so that no command has to pass it on

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, one value a line.")
model_option = click.option(
    "--model", metavar="NAME", help="One of the swarm's models, as `status` lists them. Default: its first."
)


def _all_of(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def revision_option(command: Command) -> Command:
    """Adds --revision to a command that takes a `model`, and passes the two on as one."""

    @functools.wraps(command)
    def pinned(model: str | None, revision: str | None, **others: Any) -> Any:
        if model is None and revision is not None:
            raise InvalidRequest("--revision belongs to a model; name it too")
        try:
            model = model and at_revision(model, revision)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        return command(model=model, **others)

    option = click.option("--revision", metavar="REV", help="The model's branch, tag or commit on the Hub.")
    return cast(Command, option(pinned))


def target_options(command: Command) -> Command:
    return _all_of(
        click.option("--join", multiple=True, metavar="INVITE", help="Reach a swarm through its invite."),
        click.option(
            "--state-dir", metavar="DIR", help="Use the peer of this folder. Default: the usual one."
        ),
        click.option(
            "--config",
            metavar="FILE",
            expose_value=False,
            callback=lambda context, _, file: context.meta.update({_CONFIG: file}),
            help="peerd's config file, for its state_dir and join.",
        ),
        json_option,
    )(command)


def configured() -> dict[str, Any]:
    """The settings in the file of --config or PEERD_CONFIG."""
    context = click.get_current_context(silent=True)
    file = config_file(context.meta.get(_CONFIG) if context else None, os.environ)
    try:
        return read_config(file) if file else {}
    except SetupError as error:
        raise InvalidRequest(str(error)) from None


@dataclass(frozen=True)
class Target:
    """A swarm's invites, or else the folder of a peer on this machine."""

    invites: list[str]
    folder: Path

    @classmethod
    def of(cls, join: tuple[str, ...], state_dir: str | None, *, local_only: bool = False) -> "Target":
        if join and local_only:
            raise InvalidRequest(
                "this command works only on the peer's own machine; use --state-dir, not --join"
            )
        if join and state_dir:
            raise InvalidRequest("give either --join or --state-dir, not both")
        if not (join or state_dir or local_only or os.environ.get("PEERD_STATE_DIR")):
            join = tuple(split_invites(os.environ.get("PEERD_JOIN", "")))
        if named := state_dir or os.environ.get("PEERD_STATE_DIR"):
            return cls(list(join), Path(os.path.expanduser(named)))
        settings = configured()
        folder = settings.get("state_dir") or default_state_dir()
        if settings.get("join") and not (join or local_only or os.path.exists(folder / "state.json")):
            join = tuple(invite.encode() for invite in settings["join"])
        return cls(list(join), folder)

    def find_invites(self) -> list[str]:
        return self.invites or [ask_peer(self.folder, "invite", str)]


def _number(text: str) -> int | float | str:
    """Leaves the judging to the request's own checks, so that every client words a mistake alike."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def sampling_options(command: Command) -> Command:
    def number(flag: str, metavar: str, help: str) -> Callable[[Command], Command]:
        return click.option(flag, type=_number, metavar=metavar, help=help)

    return _all_of(
        number("--max-new-tokens", "N", "Stop after N tokens. Default: at an end token, or a full context."),
        number("--min-new-tokens", "N", "Choose no end token among the first N."),
        number("--temperature", "T", "0 is greedy. This and the next six default to the checkpoint's."),
        number("--top-k", "K", "Sample among the K likeliest tokens; 0 is no limit."),
        number("--top-p", "P", "Sample among the likeliest tokens that add up to P."),
        number("--min-p", "P", "Drop tokens less than P times as likely as the likeliest."),
        number("--typical-p", "P", "Sample among the tokens of most typical surprise that add up to P."),
        number("--repetition-penalty", "R", "Above 1, makes tokens already seen less likely."),
        number("--repetition-window", "N", "Count only the last N tokens as seen."),
        number("--seed", "N", "The same seed gives the same answer. Default: a random one."),
        click.option("--stop", multiple=True, metavar="TEXT", help="Stop before this text. Repeatable."),
        click.option(
            "--stop-token-id",
            "stop_token_ids",
            multiple=True,
            type=_number,
            metavar="ID",
            help="Stop at this token. Repeatable.",
        ),
        click.option("--ignore-eos", is_flag=True, help="Treat an end token as any other."),
        click.option(
            "--speculate/--no-speculate",
            default=True,
            help="Guess ahead where it pays. On native peers the answer is the same.",
        ),
        click.option(
            "--adapter", metavar="NAME", help="Answer with this adapter; `swarmctl status` lists them."
        ),
        number("--timeout", "SECONDS", "Give up after this long, waiting included."),
    )(command)


def checked_options(given: Mapping[str, Any]) -> OptionArguments:
    """Refuses a mistake before anything is dialled, naming the flag too."""
    try:
        check_options(given)
    except InvalidRequest as error:
        name = re.split(r"\W", error.message)[0].replace("token_ids", "token_id")
        raise InvalidRequest(f"--{name.replace('_', '-')}: {error.message}") from None
    return cast(OptionArguments, {name: value for name, value in given.items() if value is not None})


def read_prompt(argument: str) -> str:
    if argument != "-":
        return argument
    data = sys.stdin.buffer.read(limits.PROMPT_BYTES + 1)
    if len(data) > limits.PROMPT_BYTES:
        raise TooLong(f"the prompt on stdin is over the limit of {limits.PROMPT_BYTES:,} bytes; shorten it")
    try:
        return decode_text(data)
    except ValueError as error:
        raise InvalidRequest(f"the prompt on stdin is not text: {error}") from None
