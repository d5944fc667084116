"""A GGUF file on the Hub, of which this machine holds the pieces that it has needed."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial

from peerd.engine.files.disk.tenancy import use
from peerd.engine.files.gguf.header import Header, read_header
from peerd.engine.files.gguf.sources.local import LocalPart
from peerd.engine.files.gguf.sources.part import Identity
from peerd.engine.files.gguf.sources.ranges import NoRanges, RemoteFile
from peerd.engine.files.hub import HubModel
from peerd.engine.files.hub_cache import cached
from peerd.engine.files.notices import notices
from peerd.engine.files.pieces.piece import Location, WholeFile
from peerd.engine.files.pieces.store import PieceStore
from peerd.engine.files.pieces.workers import side_by_side
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.stock import Piece

# Neighbours share a request up to this size, if no more than padding lies between them.
_REQUEST_BYTES, _PADDING_BYTES = 32 << 20, 256
# From this share of a file on, the rest is worth fetching too, since the Hub has a hash of the whole.
_NEARLY_ALL = 0.9


class RemotePart:
    header: Header

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._store = PieceStore(file.sha256, str(file))
        self._whole: LocalPart | None = None  # in the Hub's cache
        self._hashes: dict[Piece, bytes] = {}
        self._identity = Identity(file.sha256)
        self._label = f"Downloading {file.path.rpartition('/')[2]}"
        self.stated_sha256 = file.sha256

    def open(self, progress: OnProgress) -> None:
        if path := cached(self._file.repository, self._file.commit, self._file.path):
            self._whole = LocalPart(path, self._file.sha256)
            try:
                self._whole.open(progress)
                self.header = self._whole.header
                return
            except SetupError as error:
                self._give_up_whole(error)
        self._open_pieces(progress)

    def identify(self, swarms: Identity | None, progress: OnProgress) -> Identity:
        self._identity = swarms or self._identity
        if self._whole:
            try:
                self._identity = self._identify_whole(self._whole, progress)
            except SetupError as error:
                self._give_up_whole(error)
                self._open_pieces(progress)
        if self._identity.denies(self.header):
            self._store.discard(self.header.pieces[0])
            self._open_pieces(progress)
        if self._identity.denies(self.header):
            raise self._arrived_damaged()
        self._hashes = self._identity.hashes(self.header)
        return self._identity

    def whole(self) -> WholeFile | None:
        if (whole := self._whole) and whole.whole().path.exists():
            return whole.whole()
        self._whole = None  # It may have been freed.
        return None

    def has(self, piece: Piece) -> bool:
        return self.whole() is not None or self._store.has(piece)

    def claim(self, pieces: Collection[Piece]) -> int:
        use(self._file.sha256)
        return 0 if self.whole() else self._store.claim(pieces)

    def fetch(self, pieces: Collection[Piece], progress: OnProgress) -> None:
        use(self._file.sha256)
        self._store.use(pieces)
        if all(map(self.has, pieces)):
            return
        with self._store.downloading(progress):
            missing = sorted(piece for piece in set(pieces) if not self.has(piece))
            if (total := sum(piece.size for piece in missing)) >= _NEARLY_ALL * self._file.size:
                return self._fetch_whole(progress)
            self._store.check_room(total)
            try:
                tasks = [partial(self._fetch_run, run) for run in _runs(missing)]
                side_by_side(tasks, self._label, total, progress)
            except NoRanges as error:
                notices().warning("the whole file is downloaded", reason=str(error))
                self._fetch_whole(progress)

    def locate(self, piece: Piece, progress: OnProgress) -> Location:
        """The first round may find a damaged whole, and the second a damaged piece."""
        for _ in range(3):
            self.fetch([piece], progress)
            if whole := self._whole:
                try:
                    return whole.locate(piece, progress)
                except SetupError as error:
                    self._give_up_whole(error)
            elif location := self._store.checked(piece, self._hashes.get(piece)):
                return location
        raise self._arrived_damaged()

    def _open_pieces(self, progress: OnProgress) -> None:
        self._store.file_size = self._file.size
        parse = partial(read_header, file_size=self._file.size, where=str(self._file))
        if (piece := self._store.header()) and (location := self._store.checked(piece, None)):
            kept = location.read(0, piece.size)
            self.header = parse(lambda start, end: kept[start:end].tobytes())
            return
        data = bytearray()

        def read(report: OnProgress, start: int, end: int) -> bytes:
            for chunk in self._file.stream(start, end, may_skip=True):
                data.extend(chunk)
                report("", len(data), 0)
            return bytes(data[start:end])

        label = f"Looking up {self._file.repository}"
        (self.header,) = side_by_side([lambda report: parse(partial(read, report))], label, 0, progress)
        with self._store.downloading(progress):
            if not self._store.has(piece := self.header.pieces[0]):
                self._store.keep(piece, [bytes(data[: piece.size])], None)

    def _fetch_run(self, run: Sequence[Piece], progress: OnProgress) -> None:
        """A piece that arrives with the wrong hash gets one more try."""
        for piece in self._keep_all(run, progress):
            if self._keep_all([piece], progress):
                raise self._arrived_damaged()

    def _keep_all(self, run: Sequence[Piece], progress: OnProgress) -> list[Piece]:
        """Returns those that had the wrong hash."""
        start = run[0].offset
        with closing(self._file.stream(start, run[-1].end)) as stream:
            cutter = _Cutter(stream, start, progress)
            return [
                each for each in run if not self._store.keep(each, cutter.cut(each), self._hashes.get(each))
            ]

    def _fetch_whole(self, progress: OnProgress) -> None:
        """Into the Hub's cache, where other programs find it, and checked by the Hub's own hash."""
        file = self._file
        repository = HubModel(file.repository, file.commit, [file.path], {file.path: file.sha256})
        whole = LocalPart(repository.fetch(file.path, progress), file.sha256)
        whole.open(progress)
        if whole.header.hash != self.header.hash:
            self._store.discard(self.header.pieces[0])
            raise self._arrived_damaged()
        self._identify_whole(whole, progress)
        self._whole = whole

    def _identify_whole(self, whole: LocalPart, progress: OnProgress) -> Identity:
        if identity := whole.identify(self._identity, progress):
            return identity
        raise SetupError(
            f"The header of {whole.header.where} does not have the hash that the swarm gives it."
        )

    def _give_up_whole(self, error: SetupError) -> None:
        """It is not deleted, since another program may have put it there."""
        notices().warning("the Hub's cache holds a damaged file, so it is fetched again", reason=str(error))
        self._whole = None

    def _arrived_damaged(self) -> SetupError:
        return SetupError(
            f"A piece of {self._file} arrived damaged: it does not have the model's hash for it. "
            "Try again, and check any proxy on the way."
        )


def _runs(pieces: Iterable[Piece]) -> list[list[Piece]]:
    runs: list[list[Piece]] = []
    for piece in pieces:
        near = runs and piece.offset - runs[-1][-1].end <= _PADDING_BYTES
        if near and piece.end - runs[-1][0].offset <= _REQUEST_BYTES:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


class _Cutter:
    """Cuts pieces, in order, out of a stream that begins at `start` of their file."""

    def __init__(self, stream: Iterator[bytes], start: int, progress: OnProgress) -> None:
        self._stream, self._progress = stream, progress
        self._chunk, self._chunk_start, self._done = b"", start, 0

    def cut(self, piece: Piece) -> Iterator[bytes]:
        while True:
            part = self._chunk[max(piece.offset - self._chunk_start, 0) : piece.end - self._chunk_start]
            self._done += len(part)
            self._progress("", self._done, 0)
            yield part
            if self._chunk_start + len(self._chunk) >= piece.end:
                return
            self._chunk_start += len(self._chunk)
            self._chunk = next(self._stream)
