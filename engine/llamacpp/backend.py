"""The `Backend` over a span in another process."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from peerd.engine.backend import Factors, Floats, Segment
from peerd.engine.llamacpp import messages
from peerd.engine.llamacpp.messages import BATCH_ROWS, HEAD_ROWS, Done, Request, Shared, Step
from peerd.protocol.engine import EngineInfo
from peerd.protocol.model import Blocks


class Remote(Protocol):
    """See `Supervisor`."""

    outage: str | None

    def ready(self) -> Shared: ...

    def call(self, request: Request) -> Done: ...

    def close(self) -> None: ...


class RemoteState:
    def __init__(self, sequence: messages.Sequence) -> None:
        self.sequence = sequence
        self.length = 0
        self.lags = False  # its cache may have gone back further than its length


class _Piece(NamedTuple):
    segment: Segment
    rows: slice
    outputs: Floats


class LlamaBackend:
    gradients = None

    def __init__(self, remote: Remote, info: EngineInfo, vocabulary: int, *, whole_only: bool) -> None:
        self.info, self.width = msgspec.structs.replace(info, divisible=not whole_only), info.cache.width
        self._remote, self._vocabulary, self._whole_only = remote, vocabulary, whole_only
        self._numbers = itertools.count()
        self._dropped: deque[int] = deque()  # by any thread
        self._shared: Shared  # of the last batch
        self._made_logits: dict[bytes, int] = {}  # the shared row for each output of the last batch
        self.close = weakref.finalize(self, remote.close)

    @property
    def outage(self) -> str | None:
        return self._remote.outage

    def add_adapter(self, digest: str, factors: Mapping[str, Factors]) -> None:
        raise ValueError("llama.cpp takes no adapters")

    def new_state(self, blocks: Blocks, adapter: str | None = None) -> RemoteState:
        state = RemoteState(messages.Sequence(next(self._numbers), blocks))
        weakref.finalize(state, self._dropped.append, state.sequence.number)
        return state

    def copy_prefix(self, source: RemoteState, target: RemoteState, length: int) -> None:
        if length > source.length:
            raise ValueError("the prefix is longer than its source")
        self._remote.ready()
        self._remote.call(messages.CopyPrefix(self._take_dropped(), source.sequence, target.sequence, length))
        target.length, target.lags = length, True

    def truncate(self, state: RemoteState, length: int) -> None:
        if length < state.length:
            self._remote.ready()
            self._remote.call(messages.Truncate(self._take_dropped(), state.sequence, length))
            state.length, state.lags = length, True

    def catch_up(self, state: RemoteState, position: int, most: int) -> int:
        _check_position(state, position)
        if position == state.length and not state.lags:
            return 0
        self._remote.ready()
        done = self._remote.call(messages.CatchUp(self._take_dropped(), state.sequence, position, most))
        state.length, state.lags = position, done.lacked > most
        return done.lacked

    def forward(self, batch: Sequence[Segment]) -> list[Floats]:
        for segment in batch:
            self._check(segment)
        outputs = [np.empty((len(segment.ids), self.width), np.float32) for segment in batch]
        for pieces in _in_calls(batch, outputs):
            self._run(pieces)
        return outputs

    def logits(self, hidden: Floats) -> Floats:
        if hidden.ndim != 2 or hidden.shape[1] != self.width:
            raise ValueError(f"expected hidden states of width {self.width}, not of shape {hidden.shape}")
        if self._made_logits and len(hidden) <= HEAD_ROWS:
            rows = [self._made_logits.get(row.tobytes(), -1) for row in hidden]
            if -1 not in rows:
                return self._shared.logits[rows]
        logits = np.empty((len(hidden), self._vocabulary), np.float32)
        self._made_logits = {}
        for start in range(0, len(hidden), HEAD_ROWS):
            shared, count = self._remote.ready(), min(HEAD_ROWS, len(hidden) - start)
            shared.rows[:count] = hidden[start : start + count]
            self._remote.call(messages.Head(self._take_dropped(), count))
            logits[start : start + count] = shared.logits[:count]
        return logits

    def _check(self, segment: Segment) -> None:
        blocks, shape = segment.state.sequence.blocks, (len(segment.ids), self.width)
        _check_position(segment.state, segment.position)
        if self._whole_only and (blocks != self.info.blocks or segment.hidden is not None):
            raise ValueError("this model runs only whole, and only on tokens")
        if segment.hidden is None and blocks.start:
            raise ValueError(f"blocks {blocks} need hidden states")
        if segment.hidden is None and not 0 <= min(segment.ids) <= max(segment.ids) < self._vocabulary:
            raise ValueError(f"a token id is outside the vocabulary of {self._vocabulary}")
        if segment.hidden is not None and segment.hidden.shape != shape:
            raise ValueError(f"expected hidden states of shape {shape}, not {segment.hidden.shape}")

    def _run(self, pieces: list[_Piece]) -> None:
        self._made_logits, self._shared = {}, self._remote.ready()
        rows, steps, places, end = self._shared.rows, [], [], 0
        for segment, part, outputs in pieces:
            places.append(rows[end : (end := end + len(outputs))])
            ids = list(segment.ids[part]) if segment.hidden is None else None
            if segment.hidden is not None:
                places[-1][:] = segment.hidden[part]
            position = segment.position + part.start
            steps.append(Step(segment.state.sequence, position, len(outputs), ids, segment.prompt))
        done = self._remote.call(messages.Forward(self._take_dropped(), steps))
        for piece, step, place in zip(pieces, steps, places, strict=True):
            piece.outputs[:] = place
            piece.segment.state.length, piece.segment.state.lags = step.position + step.count, False
        self._made_logits = {row.tobytes(): index for index, row in enumerate(rows[end - done.logits : end])}

    def _take_dropped(self) -> list[int]:
        return [self._dropped.popleft() for _ in range(len(self._dropped))]


def _check_position(state: RemoteState, position: int) -> None:
    if not 0 <= position <= state.length:
        raise ValueError("a position is negative or leaves a gap in the cache")


def _in_calls(batch: Sequence[Segment], outputs: list[Floats]) -> Iterator[list[_Piece]]:
    """Segments that llama.cpp can run together are neighbours, and the shortest of the tail's come last."""

    def order(pair: tuple[Segment, Floats]) -> tuple[int, int, int]:
        blocks = pair[0].state.sequence.blocks
        return blocks.end, blocks.start, -len(pair[1])

    pieces: list[_Piece] = []
    room = BATCH_ROWS
    for segment, rows in sorted(zip(batch, outputs, strict=True), key=order):
        start = 0
        while start < len(rows):
            part = slice(start, min(len(rows), start + room))
            pieces.append(_Piece(segment, part, rows[part]))
            start, room = part.stop, room - (part.stop - start)
            if not room:
                yield pieces
                pieces, room = [], BATCH_ROWS
    if pieces:
        yield pieces
