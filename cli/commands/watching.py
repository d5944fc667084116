"""`swarmctl status --watch`: asks again and again, whoever comes and goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import trio
from rich.live import Live
from rich.text import Text

from peerd.cli.arguments import Target
from peerd.cli.signals import interruptible
from peerd.cli.tables import draw_status
from peerd.cli.terminal import Interrupted, console, harmless, print_json
from peerd.client import connect
from peerd.daemon.admin.commands import ask_peer
from peerd.protocol.doctor.status import Status
from peerd.protocol.errors import SwarmError
from peerd.protocol.requests.events import Error

Show = Callable[[Status | Error], None]

_SECONDS = 1.0
_SECONDS_PER_PEER = 0.025  # each report costs an exchange with every peer


def watch(target: Target, model: str | None, *, as_json: bool) -> NoReturn:
    if as_json:
        trio.run(_follow, target, model, print_json)
    else:
        with _screen() as show:
            trio.run(_follow, target, model, show)
    raise Interrupted


async def _follow(target: Target, model: str | None, show: Show) -> None:
    ask_local = partial(ask_peer, target.folder, "status", Status, model or "")

    async def report(status: Status | Error) -> None:
        show(status)
        peers = len(status.peers) if isinstance(status, Status) else 0
        await trio.sleep(max(_SECONDS, peers * _SECONDS_PER_PEER))

    with interruptible():
        while True:
            try:
                if not target.invites:
                    await report(await trio.to_thread.run_sync(ask_local, abandon_on_cancel=True))
                    continue
                async with connect(target.invites) as swarm:
                    while True:
                        try:
                            await report(await swarm.status(model))
                        except SwarmError as error:  # reconnecting would forget the other entries
                            await report(Error.of(error))
            except SwarmError as error:
                if error.callers_fault:
                    raise
                await report(Error.of(error))


def _drawing(report: Status | Error) -> Text:
    if isinstance(report, Status):
        return draw_status(report)
    return Text.assemble(("No answer; still asking. ", "yellow"), harmless(report.message))


@contextmanager
def _screen() -> Iterator[Show]:
    """Redraws in a terminal. Elsewhere it prints each drawing that differs from the last."""
    if console().is_terminal and not console().is_dumb_terminal:
        with Live(console=console(), auto_refresh=False) as live:
            yield lambda report: live.update(_drawing(report), refresh=True)
        return
    last = None

    def show(report: Status | Error) -> None:
        nonlocal last
        if (drawing := _drawing(report)) != last:
            console().print(last := drawing, end="\n\n", soft_wrap=True)

    yield show
