"""`--pair`: gets an invite from a member on the LAN, whose owner approves this machine's code."""

import dataclasses
import secrets
import sys
from contextlib import suppress
from functools import partial
from itertools import count

import trio
from structlog.typing import FilteringBoundLogger

from peerd.daemon.settings.peer_settings import Settings, default_name
from peerd.daemon.state.folder import StateFolder
from peerd.network.lan.board import Board
from peerd.network.lan.notices import Presence
from peerd.network.p2p import interfaces
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from peerd.protocol.lifetime import running
from peerd.protocol.membership.contact import Address
from peerd.protocol.membership.pairing_code import new_code

_ASK_SECONDS = limits.PAIRING_SECONDS / 2  # so an answer that was lost is fetched while it still stands
_WAY_OUT = "start with --join and the invite that `swarmctl invite` prints on a member"


async def paired(settings: Settings, folder: StateFolder, log: FilteringBoundLogger) -> Settings:
    """The settings to start with: as if `--join` had been given, if there was anything to pair for."""
    if not settings.pair or settings.join:
        return settings
    # A swarm that nobody else has joined was only a trial, and its key is kept in any case.
    if folder.state.swarm and folder.state.swarm.contacts and not settings.new_swarm:
        log.info("returning to the remembered swarm; to pair with another, add --new-swarm")
        return settings
    if settings.no_lan or (settings.listen and Address(settings.listen.host, 0).is_loopback):
        culprit = "--no-lan" if settings.no_lan else "a --listen on loopback"
        raise SetupError(f"--pair needs the LAN, which {culprit} rules out. Leave that out, or {_WAY_OUT}.")
    from peerd.network.lan.pairing import await_approval  # only those who pair wait for the import

    named = await _named_hosts(settings)
    board = Board(
        lambda: named or interfaces.lan_hosts(),
        lambda reason: log.warning(f"cannot use the LAN; if that lasts, {_WAY_OUT}", reason=reason),
    )
    code = new_code(secrets.SystemRandom())
    async with running(board.run), running(partial(_keep_asking, board, log)):
        _show(f"swarmctl approve {code}", settings, log)
        invite = await await_approval(board, code, settings.name or default_name())
    log.info("approved", by=invite.contact.peer)
    return dataclasses.replace(settings, join=(invite,), new_swarm=False)


async def _keep_asking(board: Board, log: FilteringBoundLogger, task_status: trio.TaskStatus[None]) -> None:
    task_status.started()
    for asked in count():
        await trio.sleep(_ASK_SECONDS)
        board.ask()
        if asked == 1 and not board.read(Presence):
            log.warning(
                "no swarm has been heard on this network. A member must listen on it (--listen 0.0.0.0), and "
                f"firewalls must pass multicast on UDP port 5353. Still waiting; or {_WAY_OUT}"
            )


async def _named_hosts(settings: Settings) -> list[str]:
    """Those of `--listen`, unless it means all. One that is wrong is refused later, with its reason."""
    with suppress(OSError, ValueError):
        if settings.listen:
            found = await trio.socket.getaddrinfo(settings.listen.host, None)
            return list({str(target[0]) for *_, target in found} & set(interfaces.lan_hosts()))
    return []


def _show(command: str, settings: Settings, log: FilteringBoundLogger) -> None:
    """At every level of the log, since nothing happens until it is read."""
    if settings.log_format == "text":
        print(
            f"To let this machine in, run this on a member of the swarm:\n\n    {command}\n", file=sys.stderr
        )
    else:
        (log.error if settings.log_level == "error" else log.warning)("waiting for approval", run=command)
