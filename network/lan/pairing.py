"""Hands an invite to the machine that shows a code: a `Knock`, an `Answer` and a `Receipt`.

SPAKE2 turns the short code into a key. Listening teaches nothing about it, and posing as either side buys
one guess for each knock. The exchange runs on the board, so it needs no open port.
"""

from contextlib import ExitStack
from typing import Any

import trio
from spake2 import SPAKE2_A, SPAKE2_B

from peerd.network.lan.board import Board
from peerd.network.lan.notices import Answer, Knock, Receipt, seal, unseal
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, SetupError, Unreachable
from peerd.protocol.membership.invite import Invite
from peerd.protocol.membership.pairing_code import label_of


class _Exchange:
    """The arithmetic takes tens of milliseconds, so both steps belong on a thread."""

    def __init__(self, side: Any, code: str) -> None:
        self._state = side(code.encode(), idA=b"peerd newcomer", idB=b"peerd member")
        self.message: bytes = self._state.start()

    def finish(self, theirs: bytes) -> bytes | None:
        try:
            return bytes(self._state.finish(theirs))
        except Exception:  # the library raises all kinds at a message that is no point of its group
            return None


async def await_approval(board: Board, code: str, name: str) -> Invite:
    refused = b""
    for _ in range(limits.PAIRING_GUESSES):
        exchange = await trio.to_thread.run_sync(_Exchange, SPAKE2_A, code)
        with board.posting(Knock(label_of(code), exchange.message, refused)):
            while not (answers := [each for each in board.read(Answer) if each.to == exchange.message]):
                await board.wait()
        answer = answers[0]
        key = await trio.to_thread.run_sync(exchange.finish, answer.message)
        if key and (invite := unseal(answer.invite, key, b"invite", Invite)):
            receipt = Receipt(answer.message, seal(name, key, b"receipt"))
            with board.posting(receipt), trio.move_on_after(limits.PAIRING_SECONDS):
                while answer in board.read(Answer):  # the member withdraws it once it has the receipt
                    await board.wait()
            return invite
        refused = answer.message
    raise SetupError(
        f"a wrong code was tried {limits.PAIRING_GUESSES} times, so this one is void. Start again for a new "
        "one. If those tries were not yours, someone on this network is guessing: use --join instead."
    )


async def approve(board: Board, code: str, invite: Invite) -> str:
    """Returns the new machine's name. Every knock with the label is answered, as two may share one."""
    answered: set[bytes] = set()
    keys: dict[bytes, bytes] = {}  # by the message of each answer
    refused: set[bytes] = set()
    board.ask()
    with ExitStack() as posts, trio.move_on_after(limits.PAIRING_SECONDS):
        while True:
            for receipt in board.read(Receipt):
                if (key := keys.get(receipt.to)) and (name := unseal(receipt.name, key, b"receipt", str)):
                    return name
            knocks = [knock for knock in board.read(Knock) if knock.label == label_of(code)]
            refused |= {knock.refused for knock in knocks} & keys.keys()
            waiting = {knock.message for knock in knocks if knock.refused not in keys} - answered
            if waiting and len(answered) < limits.PAIRING_GUESSES:
                answered.add(theirs := waiting.pop())
                exchange = await trio.to_thread.run_sync(_Exchange, SPAKE2_B, code)
                if key := await trio.to_thread.run_sync(exchange.finish, theirs):
                    keys[exchange.message] = key
                    answer = Answer(theirs, exchange.message, seal(invite, key, b"invite"))
                    posts.enter_context(board.posting(answer))
            elif refused and refused == keys.keys():
                break
            else:
                await board.wait()
    if refused:
        raise InvalidRequest("that is not the code that the new machine shows. Compare them, and try again.")
    way_out = "Or give it the invite from `swarmctl invite`, with --join."
    if keys:
        raise Unreachable(
            f"the new machine did not answer. See whether `peerd --pair` still waits. {way_out}"
        )
    raise Unreachable(
        "no machine that shows that code was heard. Check the code, that `peerd --pair` waits on this "
        f"network, and that firewalls pass UDP port 5353. {way_out}"
    )
