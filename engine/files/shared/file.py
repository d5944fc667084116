"""One weight file, of which members may have the pieces that this machine lacks."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from peerd.engine.files.memo import recall, remember
from peerd.engine.files.notices import notices
from peerd.engine.files.pieces.piece import Location, WholeFile
from peerd.engine.files.pieces.store import PieceStore
from peerd.engine.files.shared.disputes import agreed, settle
from peerd.engine.files.shared.members import Members, stocks_of
from peerd.engine.files.shared.transfer import Transfer
from peerd.protocol import limits
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece, Stock

_PAUSE_SECONDS = 0.5
_PADDING_BYTES = 256  # the most that lies between two pieces


class _Header(Protocol):
    @property
    def pieces(self) -> Sequence[Piece]: ...


H = TypeVar("H", bound=_Header)
# From the header's place on this machine, the header's size and the file's.
Parse = Callable[[Location, int, int], H]


class SharedFile:
    """A piece must have the hash that the manifest gives it, or else the one that all its holders give."""

    def __init__(
        self, sha256: str, name: str, members: Members, whole: Callable[[], WholeFile | None]
    ) -> None:
        """`whole` looks for all of the file on this machine."""
        self.store, self.name, self.whole = PieceStore(sha256, name), name, whole
        self.is_at_origin = False  # where the model's name leads, on this machine
        self.members = members
        self._hearsay: dict[Piece, set[bytes]] = {}  # the hashes that members gave, who may be gone
        self._key = f"settled {sha256}"
        self._certain = dict(recall(self._key, list[tuple[Piece, bytes]]) or ())

    def vouch_for(self, hashes: Mapping[Piece, bytes]) -> None:
        self._certain |= hashes

    def checked(self, piece: Piece) -> Location | None:
        """A piece from the Hub that belies a member must come twice alike, since either may be wrong."""
        location = self.store.checked(piece, self._certain.get(piece))
        heard = None if piece in self._certain else self._hearsay.get(piece)
        if location and heard and (digest := location.hash(piece.size)) not in heard:
            notices().warning("a piece differs from a peer's, so it is fetched again", file=self.name)
            heard.add(digest)
            self.store.discard(piece)
            return None
        return location

    def kept_header(self, parse: Parse[H], digest: bytes = b"") -> H | None:
        piece, size = self.store.header(), self.store.file_size
        if piece and size and (location := self.store.checked(piece, digest or self._certain.get(piece))):
            with suppress(SetupError):
                if (header := parse(location, piece.size, size)).pieces[0] == piece:
                    return header
        return None

    def header(self, parse: Parse[H], progress: OnProgress, digest: bytes = b"") -> H | None:
        """None if no member has it. `digest` is the manifest's hash for it."""
        if header := self.kept_header(parse, digest):
            return header
        stocks = stocks_of(self.members, self.store.sha256, progress).values()
        claims = {(next(iter(stock.hashes()), Piece(0, 0)), stock.size) for stock in stocks}
        for piece, size in sorted(claims):
            if piece.offset or not 0 < piece.size <= limits.SMALL_FILE_BYTES:
                continue
            if (other := self.store.header()) and other != piece:
                self.store.discard(other)
            self.vouch_for({piece: digest} if digest else {})
            if not self.fetch([piece], progress):
                self.store.file_size = size
                if header := self.kept_header(parse, digest):
                    return header
        return None

    def fetch(self, pieces: Collection[Piece], progress: OnProgress) -> list[Piece]:
        """Returns those that no member could give."""
        self.store.use(pieces)
        transfer = Transfer(self.members, self.store, self.name, set(pieces))
        if transfer.missing and (stocks := stocks_of(self.members, self.store.sha256, progress)):
            with self.store.downloading(progress):
                self._see_through(transfer, stocks, progress)
        return transfer.missing

    def offered_pieces(self) -> tuple[bool, bool]:
        """Whether some of the file can be had without the Hub, and whether all can."""
        if self.is_at_origin or self.whole():
            return True, True
        stocks = self.members.ask(self.store.sha256).values()
        pieces = {*self.store.pieces(), *(piece for stock in stocks for piece in stock.hashes())}
        covered = sum(piece.size + _PADDING_BYTES for piece in pieces)
        size = max((stock.size for stock in stocks), default=self.store.file_size)
        return len(pieces) > 1, 0 < size <= covered

    def _see_through(self, transfer: Transfer, stocks: Mapping[str, Stock], progress: OnProgress) -> None:
        """A member that was lost is given time to return, if no other has its pieces."""
        left, advanced, may_settle = transfer.missing_bytes, time.monotonic(), True
        least = left
        while missing := transfer.missing:
            offers = {peer: stock.hashes() for peer, stock in stocks.items()}
            hashes, disputed = agreed(offers.values())
            for piece in hashes.keys() & missing:
                self._hearsay.setdefault(piece, set()).add(hashes[piece])
            if may_settle and any(each.offset in disputed and each not in self._certain for each in missing):
                may_settle = False
                self._settle(stocks, progress)
                advanced = time.monotonic()
            tried = transfer.run_round(hashes | self._certain, offers, progress)
            if not (missing := transfer.missing) or not (tried or transfer.awaited.intersection(missing)):
                return
            if (left := transfer.missing_bytes) < least:
                least, advanced = left, time.monotonic()
            elif time.monotonic() > advanced + limits.SOURCE_WAIT_SECONDS:
                return
            elif transfer.awaited:
                progress(f"Waiting for a peer that has {self.name}", 0, 0)
                time.sleep(_PAUSE_SECONDS)
            stocks = stocks_of(self.members, self.store.sha256, progress)

    def _settle(self, stocks: Mapping[str, Stock], progress: OnProgress) -> None:
        notices().warning("peers give different hashes for a file, so all of it is checked", file=self.name)
        settled = settle(self.members, self.store.sha256, stocks, f"Checking {self.name}", progress)
        self.vouch_for(settled)
        remember(self._key, list(self._certain.items()))
        if (header := self.store.header()) and not self.checked(header):
            raise SetupError(f"A peer had sent a wrong header of {self.name}, now deleted. Start again.")
