"""Runs some of the model's blocks on hidden states, forward or back. `peerd.research` is built on it."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import msgspec
import trio

from peerd.client.computing import States, deadline_after, forward_once, new_name, run_backward, run_forward
from peerd.client.dialogue import Dialogue
from peerd.client.entries import Entries
from peerd.network.loop import Loop, wait_through_cancellation
from peerd.protocol import limits
from peerd.protocol.errors import InvalidRequest, TooLong
from peerd.protocol.model import AdapterId, Blocks, Tensor
from peerd.protocol.requests.hidden_states import (
    Compute,
    Forward,
    Taps,
    check_tensor,
    joined,
    rows_of,
    stand_in_ids,
)
from peerd.protocol.requests.options import check_number


def check_cached_batch(count: int) -> None:
    """Each sequence is a session at the entry, which has other clients too."""
    if count > limits.CACHED_SEQUENCES:
        raise TooLong(
            f"a batch of {count} sequences, beams included, is over the {limits.CACHED_SEQUENCES} "
            "that may keep caches on the peers at once; split it into smaller batches"
        )


class _Batch:
    """While one sequence waits for room, the others hold none, or two batches could wait for each other.

    That costs them only their caches.
    """

    def __init__(self, size: int, adapter: AdapterId | None) -> None:
        self.size = size
        self.adapter = adapter
        self.scope = new_name()
        self._idle: set[Dialogue] = set()
        self._waiting: set[Dialogue] = set()

    async def run(
        self, dialogue: Dialogue, request: Compute, hidden: Tensor, timeout: float | None
    ) -> States:
        def note_waiting() -> None:
            self._waiting.add(dialogue)
            self._make_room()

        self._idle.discard(dialogue)
        try:
            return await run_forward(dialogue, request, hidden, deadline_after(timeout), note_waiting)
        finally:
            self._waiting.discard(dialogue)
            self._idle.add(dialogue)
            self._make_room()

    def _make_room(self) -> None:
        while self._waiting and self._idle:
            self._idle.pop().close()


class CachedSequence:
    """One sequence whose attention cache stays on the peers. It runs one call at a time."""

    def __init__(self, loop: Loop, dialogue: Dialogue, max_length: int | None, batch: _Batch) -> None:
        self._batch = batch
        self._loop = loop
        self._dialogue = dialogue
        self._session = new_name()
        self._max_length = max_length
        self._inputs: Tensor | None = None
        self._ids: list[int] = []

    def __len__(self) -> int:
        return len(self._ids)

    async def extend(
        self, blocks: Blocks, hidden: Tensor, *, taps: Taps = "last", timeout: float | None = None
    ) -> States:
        """Appends rows, and returns their outputs. After an error the sequence is as it was."""
        check_tensor("hidden", hidden)
        inputs = joined([self._inputs, hidden]) if self._inputs else hidden
        ids = self._ids + stand_in_ids(hidden)
        work = Forward(
            ids,
            len(self),
            self._batch.scope,
            taps,
            keep=True,
            max_length=self._max_length,
            adapter=self._batch.adapter,
        )
        if not self._ids:
            work = msgspec.structs.replace(work, batch=self._batch.size)
        request = Compute(self._session, blocks, work)
        outputs = await self._loop.call(lambda: self._batch.run(self._dialogue, request, inputs, timeout))
        self._inputs, self._ids = inputs, ids
        return outputs

    @property
    def history(self) -> tuple[Tensor | None, list[int]]:
        """Give one sequence another's, as beam search does, and the peers copy what they hold of it."""
        return self._inputs, self._ids

    @history.setter
    def history(self, history: tuple[Tensor | None, list[int]]) -> None:
        self._inputs, self._ids = history

    def crop(self, length: int) -> None:
        self._inputs = rows_of(self._inputs, 0, length) if self._inputs and length else None
        self._ids = self._ids[:length]


class RemoteBlocks:
    """Tensors are [rows, width], without padding. Any number of tasks may use it at once."""

    def __init__(self, loop: Loop, entries: Entries) -> None:
        self._loop = loop
        self._entries = entries

    async def forward(
        self,
        blocks: Blocks,
        hidden: Tensor,
        *,
        taps: Taps = "last",
        adapter: AdapterId | None = None,
        timeout: float | None = None,
    ) -> States:
        """One whole sequence. Its states after each leg, with `taps="legs"`, spare `backward` some work."""
        check_tensor("hidden", hidden)
        return await self._loop.call(
            lambda: forward_once(self._entries, blocks, hidden, taps, deadline_after(timeout), adapter)
        )

    async def backward(
        self,
        blocks: Blocks,
        sequences: Sequence[Mapping[int, Tensor]],
        gradient: Tensor,
        *,
        timeout: float | None = None,
    ) -> Tensor:
        """The gradient of the inputs. It and `gradient` hold the sequences' rows one after another.

        Each of `sequences` has the hidden states that enter `blocks`, and any later ones that are known.
        It is always the gradient of the blocks without an adapter.
        """
        if not sequences or not all(blocks.start in states for states in sequences):
            raise InvalidRequest(f"each sequence needs the hidden states that enter block {blocks.start}")
        known = [{b: t for b, t in states.items() if blocks.start <= b < blocks.end} for states in sequences]
        for states in known:
            for tensor in states.values():
                check_tensor("hidden", tensor, rows=states[blocks.start].shape[0])
        check_tensor("gradient", gradient, rows=sum(states[blocks.start].shape[0] for states in known))
        return await self._loop.call(
            lambda: run_backward(self._entries, blocks, known, gradient, deadline_after(timeout))
        )

    @asynccontextmanager
    async def sequences(
        self, count: int, max_length: int | None = None, *, adapter: AdapterId | None = None
    ) -> AsyncIterator[list[CachedSequence]]:
        """Each reserves `max_length` positions at its first call, or else grows as it needs.

        If even an idle swarm could not hold them all, that call raises `TooLong`.
        """
        check_cached_batch(count)
        max_length = None if max_length is None else check_number("max_length", max_length)
        dialogues, batch = [Dialogue(self._entries) for _ in range(count)], _Batch(count, adapter)

        async def release() -> None:
            async with trio.open_nursery() as nursery:
                for dialogue in dialogues:
                    nursery.start_soon(dialogue.release)

        try:
            yield [CachedSequence(self._loop, dialogue, max_length, batch) for dialogue in dialogues]
        finally:
            await wait_through_cancellation(self._loop.spawn(release)[0])
