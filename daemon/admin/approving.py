"""`swarmctl approve`, on the member's side."""

import importlib

import trio

from peerd.actors.world import World
from peerd.network.lan.board import Board
from peerd.protocol.errors import InvalidRequest, Unreachable
from peerd.protocol.membership.invite import Invite
from peerd.protocol.membership.pairing_code import parse_code


async def approve_machine(world: World, board: Board | None, text: str, invite: Invite) -> str:
    """Returns its name. There is no board under `--no-lan`."""
    code = parse_code(text)
    way_out = "start the new machine with --join and the invite from `swarmctl invite`"
    if board is None:
        raise InvalidRequest(f"this peer runs with --no-lan. Approve on another member, or {way_out}.")
    if board.problem is not None:
        raise Unreachable(f"this peer cannot use the LAN: {board.problem}. Try another member, or {way_out}.")
    if not board.hosts:
        raise InvalidRequest(
            "this peer listens only on loopback, so no other machine can join it. Restart it with "
            f"`--listen 0.0.0.0:{world.contact.addresses[0].port}` while on a network, and approve again."
        )
    await trio.to_thread.run_sync(importlib.import_module, "spake2")  # it computes as it loads
    from peerd.network.lan.pairing import approve

    name = await approve(board, code, invite)
    world.log.info("approved a new machine", name=name)
    return name
