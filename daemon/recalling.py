"""A peer that is given neither a model nor a way into a swarm comes back as it last ran."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from peerd.daemon.settings.peer_settings import (
    OPTIONS,
    Settings,
    checked_settings,
    config_file,
    default_state_dir,
    flag_of,
    given_values,
    parse_values,
    read_config,
    variables_in,
)
from peerd.daemon.state.folder import Membership, StateFolder
from peerd.daemon.state.last_run import FILE_NAME, FORMAT, LastRun, read_last_run, write_last_run
from peerd.protocol.errors import SetupError

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_AFRESH = ("model", "join", "pair")  # with any of these, nothing is recalled
_NOT_REPLAYED = {"join", "pair", "new_swarm", "new_model", "state_dir"}
_FORGETTING = "Add --forget, or name a model, to start without the last run's options."


class _Recalled(NamedTuple):
    options: dict[str, Any]  # as they were written
    config: Path | None
    values: dict[str, Any]  # of both, parsed


@dataclass(frozen=True)
class Start:
    settings: Settings
    options: dict[str, Any]  # for the next start
    config: Path | None
    recalled: list[str]  # as a command line

    def log_recalled(self, log: "FilteringBoundLogger") -> None:
        if self.recalled:
            log.info("starting as it last ran; --forget prevents that", recalled=shlex.join(self.recalled))
        if self.config and not os.path.exists(self.config):
            log.warning("starting without the last run's config file, which is gone", file=str(self.config))

    def remember(self, log: "FilteringBoundLogger") -> None:
        """Call it off the loop, once the peer serves. A full disk is no reason to stop that."""
        folder = self.settings.state_dir or default_state_dir()
        try:
            swarm = StateFolder(folder).state.swarm
            config = str(self.config) if self.config else None
            run = LastRun(FORMAT, self.options, config, swarm.manifest.digest if swarm else None)
            write_last_run(folder, run)
        except (OSError, ValueError) as error:  # the second for a path that is not UTF-8
            log.warning("could not save the options for the next start", reason=str(error))


def plan_start(
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    config: str | None = None,
    *,
    forget: bool = False,
) -> Start:
    """Flags beat variables, which beat the config file, which beats what is recalled."""
    given, file = given_values(flags, environment, config), config_file(config, environment)
    folder = given.get("state_dir") or default_state_dir()
    recalled, swarm = _Recalled({}, None, {}), None
    if not any(given.get(name) for name in _AFRESH):
        swarm = _remembered_swarm(folder)
        if not forget:
            try:
                recalled = _recall(folder, swarm, with_config=file is None)
            except SetupError as error:
                raise SetupError(f"{error} {_FORGETTING}") from None
    returning = swarm is not None and not given.get("new_swarm")
    settings = checked_settings(recalled.values | given, returning=returning)
    kept = {name: value for name, value in recalled.options.items() if name not in given}
    written = variables_in(environment) | {key.lower().replace("-", "_"): flags[key] for key in flags}
    new = {name: _anchored(name, value, given[name]) for name, value in written.items()}
    options = {name: value for name, value in (kept | new).items() if name not in _NOT_REPLAYED}
    words = _as_words(kept) + (["--config", str(recalled.config)] if recalled.config else [])
    return Start(settings, options, file.absolute() if file else recalled.config, words)


def _remembered_swarm(folder: Path) -> Membership | None:
    try:
        return StateFolder(folder).state.swarm
    except OSError as error:
        raise SetupError(f"cannot read the state folder {folder}: {error.strerror}.") from None


def _recall(folder: Path, swarm: Membership | None, *, with_config: bool) -> _Recalled:
    # An earlier release stored no options, and each of its peers named its model.
    last = read_last_run(folder) or LastRun(FORMAT, {"model": swarm.manifest.name} if swarm else {})
    options = {name: value for name, value in last.options.items() if name not in _NOT_REPLAYED}
    values = parse_values(options, lambda name: f"{name!r} in {folder / FILE_NAME}")
    if swarm and last.model not in (None, swarm.manifest.digest) and values.get("blocks") is not None:
        del options["blocks"], values["blocks"]  # it has followed the swarm to a model with other blocks
    config = Path(last.config) if last.config and with_config else None
    if config and os.path.exists(config):
        values = {
            name: value for name, value in read_config(config).items() if name not in _NOT_REPLAYED
        } | values
    return _Recalled(options, config, values)


def _anchored(name: str, written: Any, parsed: Any) -> Any:
    """With its paths made absolute, since the next start may be from another folder."""
    if isinstance(parsed, Path):
        return str(parsed.absolute())
    if OPTIONS[name].metavar == "MODEL":
        return _anchored_model(parsed)
    if OPTIONS[name].metavar == "NAME=MODEL":
        return [f"{key}={_anchored_model(model)}" for key, model in parsed]
    return [_plain(each) for each in written] if type(written) in (list, tuple) else _plain(written)


def _plain(value: Any) -> str | int:
    """`run_peer` may be given objects, which the parsers read as text."""
    return value if isinstance(value, str | int) else str(value)


def _anchored_model(model: str) -> str:
    path = os.path.expanduser(model)
    return str(Path(path).absolute()) if model.startswith(".") or os.path.exists(path) else model


def _as_words(options: Mapping[str, Any]) -> list[str]:
    words = [options["model"]] if "model" in options else []
    for name, value in options.items():
        if OPTIONS[name].metavar == "KEY":
            words += [flag_of(name), "hidden"]
        elif not OPTIONS[name].metavar:
            words += [flag_of(name)] if OPTIONS[name].parse(value) else []
        elif name != "model":
            for each in value if isinstance(value, list) else [value]:
                words += [flag_of(name), str(each)]
    return words
