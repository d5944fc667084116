"""A client's side of one call that carries hidden states or gradients."""

import math
import secrets
from collections.abc import Callable
from contextlib import closing

import msgspec
import trio

from peerd.client.dialogue import Dialogue
from peerd.client.entries import Entries
from peerd.protocol import limits
from peerd.protocol.errors import Cancelled, ClosedLeg, NoRoute, SwarmError
from peerd.protocol.model import AdapterId, Blocks, Tensor
from peerd.protocol.requests.events import Done, Error, Waiting
from peerd.protocol.requests.hidden_states import (
    Backward,
    Compute,
    Fetch,
    Forward,
    Restart,
    Rows,
    Taps,
    joined,
    rows_of,
    stand_in_ids,
)
from peerd.protocol.requests.options import check_number
from peerd.protocol.wire.messages import Cancel, Message, WireMessage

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


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else trio.current_time() + check_number("timeout", timeout)


async def run_forward(
    dialogue: Dialogue,
    request: Compute,
    hidden: Tensor,
    deadline: float,
    on_waiting: Callable[[], None] | None = None,
) -> States:
    assert isinstance(request.direction, Forward)
    exchange = _Exchange(request, {request.blocks.start: hidden}, None, deadline)
    exchange.on_waiting = on_waiting
    await _run(dialogue, exchange)
    return {block: exchange.result(block, request.direction.wanted) for block in sorted(exchange.results)}


async def forward_once(
    entries: Entries,
    blocks: Blocks,
    hidden: Tensor,
    taps: Taps,
    deadline: float,
    adapter: AdapterId | None = None,
) -> States:
    request = Compute(new_name(), blocks, Forward(stand_in_ids(hidden), 0, new_name(), taps, adapter=adapter))
    with closing(Dialogue(entries)) as dialogue:
        return await run_forward(dialogue, request, hidden, deadline)


async def run_backward(
    entries: Entries, blocks: Blocks, sequences: list[States], gradient: Tensor, deadline: float
) -> Tensor:
    """Each leg needs its own inputs. Where a route parts the blocks in a new place, they are computed."""
    lengths = tuple(states[blocks.start].shape[0] for states in sequences)
    request = Compute(new_name(), blocks, Backward(lengths))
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


def new_name() -> str:
    return secrets.token_hex(12)
