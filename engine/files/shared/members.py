"""What loading needs of the swarm's other members."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from peerd.engine.files.pieces.workers import side_by_side
from peerd.protocol.engine import OnProgress
from peerd.protocol.membership.stock import Piece, Stock

# The bytes of some ranges, in order, in chunks that each lie within one range. Raises `MemberLost`.
Read = Callable[[Sequence[Piece]], Iterator[bytes]]


class Members(Protocol):
    """The calls block, and may come from any thread but the loop's."""

    def ask(self, sha256: str) -> dict[str, Stock]:
        """By peer, of those that have some of that file."""

    def awaits(self, files: Collection[str]) -> bool:
        """Whether one that has offered any of these hashes stopped answering only a short while ago."""

    def connect(self, peer: str, sha256: str) -> AbstractContextManager[Read]:
        """To one that `ask` has listed. Raises `MemberLost`."""


def stocks_of(members: Members, sha256: str, progress: OnProgress) -> dict[str, Stock]:
    return side_by_side([lambda _: members.ask(sha256)], "Asking the other peers", 0, progress)[0]
