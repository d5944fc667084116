"""Fetches pieces of one file from several members at once."""

import threading
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from humanfriendly.text import pluralize

from peerd.engine.files.notices import notices
from peerd.engine.files.pieces.store import PieceStore
from peerd.engine.files.pieces.workers import WORKERS, side_by_side
from peerd.engine.files.shared.members import Members, Read
from peerd.protocol.engine import OnProgress
from peerd.protocol.membership.contact import short_id
from peerd.protocol.membership.stock import MemberLost, Piece

_RUN_BYTES = 32 << 20  # asked of one member without a pause
_RUNS_EACH = 4  # at least, so that a faster member takes more
_WRONG_COPIES = 2  # of one piece from one member
_WRONG_PIECES = 8  # from one member


class Transfer:
    """It takes rounds, since each member leaves the round at its first fault."""

    def __init__(self, members: Members, store: PieceStore, name: str, wanted: Collection[Piece]) -> None:
        self.awaited: set[Piece] = set()  # offered by a member that was then lost
        self._members, self._store, self._name, self._wanted = members, store, name, wanted
        self._wrong: Counter[tuple[str, Piece]] = Counter()
        self._taken: set[Piece] = set()
        self._taking = threading.Lock()

    @property
    def missing(self) -> list[Piece]:
        return [piece for piece in self._wanted if not self._store.has(piece)]

    @property
    def missing_bytes(self) -> int:
        return sum(piece.size - self._store.begun(piece) for piece in self.missing)

    def run_round(
        self, hashes: Mapping[Piece, bytes], offers: Mapping[str, Mapping[Piece, bytes]], progress: OnProgress
    ) -> bool:
        """Of the missing pieces that have `hashes`. False if there is nobody left to try for any."""
        sources = {
            piece: self._sources(piece, hashes[piece], offers) for piece in self.missing if piece in hashes
        }
        rarest_first = sorted(filter(sources.get, sources), key=lambda piece: (len(sources[piece]), piece))
        queues = {peer: deque(piece for piece in rarest_first if peer in sources[piece]) for peer in offers}
        if not (queues := {peer: queue for peer, queue in queues.items() if queue}):
            return False
        self._store.check_room(coming := sum(piece.size - self._store.begun(piece) for piece in rarest_first))
        run_bytes = min(_RUN_BYTES, coming // (_RUNS_EACH * len(queues)))
        total = sum(piece.size for piece in self._wanted)
        before = total - self.missing_bytes
        self._taken.clear()
        side_by_side(
            [partial(self._draw, peer, queue, hashes, run_bytes) for peer, queue in queues.items()],
            f"Fetching {self._name} from {pluralize(min(len(queues), WORKERS), 'peer')}",
            coming,
            lambda label, done, _: progress(label, min(before + done, total), total),
        )
        return True

    def _sources(self, piece: Piece, digest: bytes, offers: Mapping[str, Mapping[Piece, bytes]]) -> list[str]:
        """Of those that offer it, the ones that have sent it wrong least often."""
        faults = {peer: self._wrong[peer, piece] for peer in offers if offers[peer].get(piece) == digest}
        in_all = Counter(peer for peer, _ in self._wrong.elements())
        faults = {peer: n for peer, n in faults.items() if n < _WRONG_COPIES and in_all[peer] < _WRONG_PIECES}
        return [peer for peer, count in faults.items() if count == min(faults.values())]

    def _draw(
        self,
        peer: str,
        queue: deque[Piece],
        hashes: Mapping[Piece, bytes],
        run_bytes: int,
        progress: OnProgress,
    ) -> None:
        offered, done = set(queue), 0

        def counted(read: Read, ranges: Sequence[Piece]) -> Iterator[bytes]:
            nonlocal done
            for chunk in read(ranges):
                progress("", done := done + len(chunk), 0)
                yield chunk

        try:
            with self._members.connect(peer, self._store.sha256) as read:
                while run := self._next_run(queue, run_bytes):
                    if wrong := self._keep(run, hashes, partial(counted, read)):
                        self._wrong[peer, wrong] += 1
                        notices().warning("a peer sent wrong bytes", peer=short_id(peer), file=self._name)
                        return
        except MemberLost as error:
            if not offered <= self.awaited:
                notices().info("a transfer broke off", peer=short_id(peer), reason=str(error))
            self.awaited |= offered

    def _next_run(self, queue: deque[Piece], run_bytes: int) -> list[Piece]:
        run, size = [], 0
        with self._taking, suppress(IndexError):
            while size <= run_bytes:
                if (piece := queue.popleft()) not in self._taken:
                    self._taken.add(piece)
                    run.append(piece)
                    size += piece.size
        return run

    def _keep(self, run: Sequence[Piece], hashes: Mapping[Piece, bytes], read: Read) -> Piece | None:
        """Stops at a piece with the wrong hash, and returns it."""
        begun = {piece: self._store.begun(piece) for piece in run}
        chunks = read([Piece(piece.offset + begun[piece], piece.size - begun[piece]) for piece in run])
        for piece in run:
            if not self._store.finish(piece, begun[piece], chunks, hashes[piece]):
                return piece
        return None
