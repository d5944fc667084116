"""Runs some of the model's blocks on hidden states, forward or back. `peerd.research` is built on it."""

import math
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing

import msgspec
import trio

from peerd.client.dialogue import Dialogue
from peerd.client.entries import Entries
from peerd.network.loop import Loop, wait_through_cancellation
from peerd.protocol import limits
from peerd.protocol.errors import Cancelled, ClosedLeg, InvalidRequest, NoRoute, SwarmError, TooLong
from peerd.protocol.events import Done, Error, Waiting
from peerd.protocol.messages import Cancel, Message, WireMessage
from peerd.protocol.model import Blocks, Tensor
from peerd.protocol.options import check_number
from peerd.protocol.tensors import (
    Backward,
    Compute,
    Fetch,
    Forward,
    Restart,
    Rows,
    Taps,
    check_tensor,
    joined,
    rows_of,
    stand_in_ids,
)

# Tensors of [rows, width], by the block that they enter. Those after the last block have its number plus one.
States = dict[int, Tensor]


class _Exchange:
    """One call. Whatever a route gave is dropped with it, since the next gives all of it again."""

    finish = None

    def __init__(self, request: Compute, hidden: States, gradient: Tensor | None, deadline: float) -> None:
        self.deadline = deadline
        self.advance = 0
        self.on_waiting: Callable[[], None] | None = None
        self.results: dict[int, list[Rows]] = {}
        self.lacking: list[int] = []  # the blocks whose inputs the route needs, and that are not known
        self._request = request
        self._hidden = hidden
        self._gradients = {request.blocks.end: gradient} if gradient else {}
        self._route: Restart | None = None

    def remaining(self) -> Compute:
        timeout = max(self.deadline - trio.current_time(), 1e-9) if self.deadline < math.inf else None
        return msgspec.structs.replace(self._request, timeout=timeout, resumed=self._route is not None)

    def receive(self, message: Message) -> WireMessage | None:
        match message:
            case Restart(legs):
                self._route, self.results = message, {}
                self._gradients = {b: g for b, g in self._gradients.items() if b == self._request.blocks.end}
                if self._gradients and not self.lacking:
                    self.lacking = [leg.start for leg in legs if leg.start not in self._hidden]
                return Cancel() if self.lacking else None
            case Waiting() if self.on_waiting:
                self.on_waiting()
            case Rows():
                self.results.setdefault(message.block, []).append(message)
                self.advance = max(self.advance, sum(map(len, self.results.values())))
            case Fetch(gradient, block, start, end) if not self.lacking:
                if gradient and block not in self._gradients:
                    self._gradients[block] = self.result(block, 0)
                source = self._gradients[block] if gradient else self._hidden[block]
                return Rows(gradient, block, start, rows_of(source, start, end))
        return None

    def result(self, block: int, start: int) -> Tensor:
        parts = self.results[block]
        whole = joined([part.values for part in parts])
        return rows_of(whole, start - parts[0].position, whole.shape[0])

    def whole(self, done: Done) -> Done:
        return done

    def without_entry(self, error: SwarmError) -> Error:
        closed = [ClosedLeg(leg.peer, False) for leg in reversed(self._route.legs)] if self._route else []
        return Error(error.code, error.message, closed)


async def _run(dialogue: Dialogue, exchange: _Exchange) -> None:
    """If it is cancelled, it still waits for the ending."""

    async def cancel_with_the_caller() -> None:
        try:
            await trio.sleep_forever()
        finally:
            if ending is None:
                dialogue.cancel()

    ending: Done | Error | None = None
    dialogue.rearm()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel_with_the_caller)
        with trio.CancelScope(shield=True):
            ending = await dialogue.exchange(exchange)
        nursery.cancel_scope.cancel()
    if isinstance(ending, Error) and not (exchange.lacking and ending.code == Cancelled.code):
        raise ending.exception()


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else trio.current_time() + check_number("timeout", timeout)


async def run_forward(
    dialogue: Dialogue,
    request: Compute,
    hidden: Tensor,
    deadline: float,
    on_waiting: Callable[[], None] | None = None,
) -> States:
    assert isinstance(request.work, Forward)
    exchange = _Exchange(request, {request.blocks.start: hidden}, None, deadline)
    exchange.on_waiting = on_waiting
    await _run(dialogue, exchange)
    return {block: exchange.result(block, request.work.wanted) for block in sorted(exchange.results)}


async def forward_once(
    entries: Entries, blocks: Blocks, hidden: Tensor, taps: Taps, deadline: float
) -> States:
    request = Compute(_new_name(), blocks, Forward(stand_in_ids(hidden), 0, _new_name(), taps))
    with closing(Dialogue(entries)) as dialogue:
        return await run_forward(dialogue, request, hidden, deadline)


async def run_backward(
    entries: Entries, blocks: Blocks, sequences: list[States], gradient: Tensor, deadline: float
) -> Tensor:
    """Each leg needs its own inputs. Where a route parts the blocks in a new place, they are computed."""
    lengths = tuple(states[blocks.start].shape[0] for states in sequences)
    request = Compute(_new_name(), blocks, Backward(lengths))
    for _ in range(limits.FAILURES_WITHOUT_PROGRESS):
        known = set.intersection(*map(set, sequences))
        hidden = {block: joined([states[block] for states in sequences]) for block in known}
        exchange = _Exchange(request, hidden, gradient, deadline)
        with closing(Dialogue(entries)) as dialogue:
            await _run(dialogue, exchange)
        if not exchange.lacking:
            return exchange.result(blocks.start, 0)
        for block in exchange.lacking:
            for states in (states for states in sequences if block not in states):
                start = max(each for each in states if each < block)
                states |= await forward_once(entries, Blocks(start, block), states[start], "last", deadline)
    raise NoRoute(f"the route changed {limits.FAILURES_WITHOUT_PROGRESS} times in a row; try again")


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

    def __init__(self, size: int) -> None:
        self.size = size
        self.scope = _new_name()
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
            return await run_forward(dialogue, request, hidden, _deadline(timeout), note_waiting)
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
        self._session = _new_name()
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
        work = Forward(ids, len(self), self._batch.scope, taps, keep=True, max_length=self._max_length)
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
        self, blocks: Blocks, hidden: Tensor, *, taps: Taps = "last", timeout: float | None = None
    ) -> States:
        """One whole sequence. Its states after each leg, with `taps="legs"`, spare `backward` some work."""
        check_tensor("hidden", hidden)
        return await self._loop.call(
            lambda: forward_once(self._entries, blocks, hidden, taps, _deadline(timeout))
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
        """
        if not sequences or not all(blocks.start in states for states in sequences):
            raise InvalidRequest(f"each sequence needs the hidden states that enter block {blocks.start}")
        known = [{b: t for b, t in states.items() if blocks.start <= b < blocks.end} for states in sequences]
        for states in known:
            for tensor in states.values():
                check_tensor("hidden", tensor, rows=states[blocks.start].shape[0])
        check_tensor("gradient", gradient, rows=sum(states[blocks.start].shape[0] for states in known))
        return await self._loop.call(
            lambda: run_backward(self._entries, blocks, known, gradient, _deadline(timeout))
        )

    @asynccontextmanager
    async def sequences(
        self, count: int, max_length: int | None = None
    ) -> AsyncIterator[list[CachedSequence]]:
        """Each reserves `max_length` positions at its first call, or else grows as it needs.

        If even an idle swarm could not hold them all, that call raises `TooLong`.
        """
        check_cached_batch(count)
        max_length = None if max_length is None else check_number("max_length", max_length)
        dialogues, batch = [Dialogue(self._entries) for _ in range(count)], _Batch(count)

        async def release() -> None:
            async with trio.open_nursery() as nursery:
                for dialogue in dialogues:
                    nursery.start_soon(dialogue.release)

        try:
            yield [CachedSequence(self._loop, dialogue, max_length, batch) for dialogue in dialogues]
        finally:
            await wait_through_cancellation(self._loop.spawn(release)[0])


def _new_name() -> str:
    return secrets.token_hex(12)
