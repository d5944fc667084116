"""`swarmctl`'s commands for the models on this machine's disk."""

import click

from peerd.cli.arguments import Command, json_option, revision_option
from peerd.cli.terminal import harmless, note, print_json, progress_bars

_HEADINGS = ("name", "id", "stored", "others'", "last used")


def _on_this_machine(command: Command) -> Command:
    """Scripts give --state-dir to every command, but all of a user's peers share one disk."""
    return click.option("--state-dir", hidden=True, expose_value=False)(json_option(command))


def _size(count: int) -> str:
    from humanfriendly import format_size

    return str(format_size(count))


@click.command()
@_on_this_machine
def models(as_json: bool) -> None:
    """List the models on this disk, with what peerd has stored of each."""
    from peerd.daemon.disk import list_models

    listing = list_models()
    if as_json:
        return print_json(listing)
    if not listing.models:
        return print("No model is on this disk yet. `swarmctl pull` fetches one, and so does a peer.")
    rows = [
        (
            harmless(model.name),
            model.id,
            _size(model.bytes),
            _size(model.other_bytes) if model.other_bytes else "-",
            "in use" if model.in_use else f"{model.last_used.astimezone():%Y-%m-%d %H:%M}",
        )
        for model in listing.models
    ]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    for row in (_HEADINGS, *rows):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    note(f"peerd stores {_size(listing.total_bytes)}, which `swarmctl rm` frees. Others' files always stay.")


@click.command()
@click.argument("model")
@_on_this_machine
@revision_option
def pull(model: str, as_json: bool) -> None:
    """Download all of MODEL, named as for peerd. A peer here then needs no Hub, and can pass it on."""
    from peerd.daemon.disk import pull_model

    with progress_bars() as progress:
        pulled = pull_model(model, progress)
    size = _size(pulled.bytes + pulled.other_bytes)
    print_json(pulled) if as_json else print(harmless(f"pulled {pulled.name} ({size})"))


@click.command()
@click.argument("model")
@_on_this_machine
def rm(model: str, as_json: bool) -> None:
    """Free what peerd has stored of MODEL, a name or id from `swarmctl models`.

    Files that you or another program put on the disk stay.
    """
    from peerd.daemon.disk import remove_model

    removal = remove_model(model)
    if as_json:
        return print_json(removal)
    print(harmless(f"freed {_size(removal.freed_bytes)} of {removal.removed}"))
    if removal.kept_bytes:
        note(f"{_size(removal.kept_bytes)} stay, which a running peer needs to take requests.")
    if removal.other_bytes:
        note(f"{_size(removal.other_bytes)} stay, which peerd did not put there.")


COMMANDS = [models, pull, rm]
