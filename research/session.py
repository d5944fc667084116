"""A batch of sequences whose attention caches stay on the peers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from transformers.cache_utils import Cache

from peerd.client.remote_blocks import CachedSequence, check_cached_batch
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.model import Blocks
from peerd.protocol.requests.hidden_states import stand_in_ids
from peerd.protocol.span.ledger import common_prefix
from peerd.research.autograd import States, ThroughSession
from peerd.research.batches import (
    FLOATS,
    check_finite,
    check_form,
    checked_mask,
    from_wire,
    padded,
    to_wire,
    unpadded,
)
from peerd.research.blocking_client import BlockingClient, together

_entered: ContextVar[tuple["InferenceSession", ...]] = ContextVar("entered", default=())


def active_session(connection: BlockingClient, span: Blocks) -> "InferenceSession | None":
    """The innermost one for these blocks whose `with` block the caller is in."""
    return next((each for each in reversed(_entered.get()) if each.serves(connection, span)), None)


class InferenceSession(Cache):
    """To transformers it is a cache. Its first call fixes the batch's size, and reserves the room."""

    def __init__(self, connection: BlockingClient, span: Blocks, width: int, max_length: int | None) -> None:
        super().__init__(layers=[])
        self.max_length = max_length
        self.new_tokens: int | None = None  # without a max_length, room for these is reserved
        self.is_for_one_call = False
        self.transcript: tuple[torch.Tensor, torch.Tensor] | None = None  # `generate`'s ids, and their mask
        self._connection = connection
        self._span = span
        self._width = width
        self._sequences: list[CachedSequence] = []
        self._release: Callable[[], None] = lambda: None
        self._mask = torch.zeros((0, 0), dtype=torch.bool)
        self._generated_to = 0
        self._generating = False
        self._lock = threading.RLock()
        self._closed = False

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(tuple(each for each in _entered.get() if each is not self))
        self.close()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"InferenceSession(blocks={self._span}, position={self.position})"

    def close(self) -> None:
        self._closed = True
        self._release()

    def serves(self, connection: BlockingClient, span: Blocks) -> bool:
        return connection is self._connection and span == self._span

    @property
    def position(self) -> int:
        """How many positions it holds, padding included."""
        return self._mask.shape[1]

    @property
    def output_ids(self) -> torch.Tensor | None:
        """All that `generate` has been given and has made."""
        return self.transcript[0] if self.transcript else None

    def step(self, hidden_states: torch.Tensor, attention_mask: Any = None) -> torch.Tensor:
        """Appends hidden states, and returns the last block's for them. The mask covers only these."""
        check_form("hidden_states", hidden_states, ("batch", "positions", self._width), FLOATS)
        mask = checked_mask(attention_mask, *hidden_states.shape[:2])
        return self.outputs(hidden_states, mask, each=False)[-1]

    def mask_with(self, new: torch.Tensor) -> torch.Tensor:
        """Refuses a batch that the session cannot take."""
        check_cached_batch(len(new))
        if self.position and len(new) != len(self._mask):
            raise InvalidRequest(
                f"this session holds a batch of {len(self._mask)}, not {len(new)}; open another for that one"
            )
        whole = torch.cat([self._mask, new], dim=1) if self.position else new
        if self.max_length is not None and (longest := int(whole.sum(1).max())) > self.max_length:
            raise TooLong(
                f"a sequence would grow to {longest} positions, over this session's max_length of "
                f"{self.max_length}; open one with a larger max_length, or ask for fewer tokens"
            )
        return whole

    def outputs(self, hidden: torch.Tensor, mask: torch.Tensor, *, each: bool) -> list[torch.Tensor]:
        """As `SwarmBlocks.outputs`. After an error the session is as it was."""
        with self._alone():
            whole = self.mask_with(mask)
            check_finite(f"the input of block {self._span.start}", hidden, mask)
            self._reserve(mask)
            fed = [sequence for sequence, real in zip(self._sequences, mask, strict=True) if real.any()]
            inputs = zip(fed, unpadded(hidden, mask), strict=True)
            jobs = [partial(self._extend, sequence, rows, each) for sequence, rows in inputs]
            before = [sequence.history for sequence in fed]
            # One of a new batch goes ahead, so that the entry can refuse them all before the others open.
            waves = [jobs] if any(map(len, fed)) else [jobs[:1], jobs[1:]]
            try:
                results = [
                    states for wave in waves for states in self._connection.run(partial(together, wave))
                ]
            except BaseException:
                for sequence, history in zip(fed, before, strict=True):
                    sequence.history = history
                raise
            self._mask = whole
        ends = range(self._span.start + 1 if each else self._span.end, self._span.end + 1)
        outputs = (padded([states[end] for states in results], mask, hidden) for end in ends)
        return [ThroughSession.apply(hidden, output) for output in outputs]  # type: ignore[no-untyped-call]

    @contextmanager
    def retold(self) -> Iterator[None]:
        """For `generate`, which gives the whole history again. What the sequences hold of it is skipped."""
        with self._alone():
            if self.position != self._generated_to:
                raise InvalidRequest(
                    "this session holds hidden states that generate did not make, so it cannot go on from "
                    "them; open another session"
                )
            self._mask, self._generating = self._mask[:, :0], True
            try:
                yield
            except BaseException:
                self._keep(0)
                raise
            finally:
                self._generated_to, self._generating = self.position, False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.position

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        histories = [self._sequences[index].history for index in beam_idx.tolist()]
        for sequence, history in zip(self._sequences, histories, strict=True):
            sequence.history = history
        self._mask = self._mask[beam_idx.cpu()]

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number drops that many positions, and a positive one keeps them."""
        if not tokens_to_remove:
            return
        stepped = self.position - self._generated_to  # these have no ids
        self._keep(tokens_to_remove)
        if self._generating:  # it drops wrong guesses, which the transcript never held
            return
        self._generated_to = min(self._generated_to, self.position)
        if self.transcript and (tokens_to_remove > 0 or -tokens_to_remove > stepped):
            end = tokens_to_remove if tokens_to_remove > 0 else tokens_to_remove + stepped
            ids, mask = (each[:, :end] for each in self.transcript)
            self.transcript = (ids, mask) if ids.numel() else None

    def reset(self) -> None:
        self._keep(0)
        self.transcript, self._generated_to = None, 0

    def _keep(self, end: int) -> None:
        self._mask = self._mask[:, :end]
        for index, sequence in enumerate(self._sequences):
            sequence.crop(int(self._mask[index : index + 1].sum()))

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._closed:
            raise InvalidRequest("this session has been closed; open another with inference_session()")
        if not self._lock.acquire(blocking=False):
            raise InvalidRequest("a session runs one call at a time; give each thread its own")
        try:
            yield
        finally:
            self._lock.release()

    def _reserve(self, mask: torch.Tensor) -> None:
        if len(mask) != len(self._sequences):
            self._release()
            room = self.max_length
            if room is None and self.new_tokens is not None:
                room = int(mask.sum(1).max()) + self.new_tokens
            remote, adapter = self._connection.swarm.blocks, self._connection.adapter
            sequences = remote.sequences(len(mask), room, adapter=adapter)
            self._sequences, self._release = self._connection.hold(sequences)

    async def _extend(self, sequence: CachedSequence, rows: torch.Tensor, each: bool) -> States:
        known = 0
        if not self.position and len(sequence):  # retold
            known = 0 if each else common_prefix(stand_in_ids(to_wire(rows))[:-1], sequence.history[1])
            sequence.crop(known)
        hidden, timeout = to_wire(rows[known:]), self._connection.timeout
        states = await sequence.extend(self._span, hidden, taps="blocks" if each else "last", timeout=timeout)
        skipped = rows.new_zeros((known, self._width))
        return {block: torch.cat([skipped, from_wire(tensor)]) for block, tensor in states.items()}
