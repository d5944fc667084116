"""One answer, as its caller reads it."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

from peerd.client.dialogue import Dialogue, Update
from peerd.client.transcript import Transcript
from peerd.network.loop import Loop, threadsafe, wait_through_cancellation
from peerd.protocol.errors import Cancelled, SwarmError
from peerd.protocol.events import Done, Error, Progress, Route, Token
from peerd.protocol.messages import Accepted, Generate

Item = TypeVar("Item")


class _Iterator(Generic[Item]):
    """Not a generator, so that leaving a loop early needs no clean-up."""

    def __init__(self, take: Callable[[], Awaitable[Item]]) -> None:
        self._take = take

    def __aiter__(self) -> "_Iterator[Item]":
        return self

    async def __anext__(self) -> Item:
        return await self._take()


class Stream:
    """Iterate over it for tokens, or over `events()` for routes and progress too.

    Once it has ended, `result` or `error` says how. Leaving the block early ends it in `Cancelled`.
    """

    def __init__(self, loop: Loop, dialogue: Dialogue, request: Generate, transcript: Transcript) -> None:
        self.session = request.session
        self.error: SwarmError | None = None
        self._result: Done | None = None
        self._loop = loop
        self._dialogue = dialogue
        self._transcript = transcript
        self._updates: deque[Update] = deque()
        self._changed = anyio.Event()
        wake = threadsafe(lambda: self._changed.set())

        def emit(update: Update) -> None:
            self._updates.append(update)
            wake()

        loop.soon(dialogue.rearm)
        self._ending: Future[Done | Error] = loop.spawn(lambda: dialogue.call(request, emit))[0]
        self._ending.add_done_callback(lambda _: wake())

    @property
    def result(self) -> Done:
        """Raises the stream's error if it has one."""
        if self._result is None:
            raise self.error or RuntimeError("the answer has not ended yet; read the stream to its end first")
        return self._result

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Token:
        while not isinstance(event := await self._next_event(), Token):
            pass
        return event

    def events(self) -> AsyncIterator[Route | Progress | Token]:
        return _Iterator(self._next_event)

    async def text(self) -> str:
        """Reads the rest of the stream, and returns the whole answer."""
        async for _ in self:
            pass
        return self.result.text

    def cancel(self) -> None:
        """Ends the request in order. Iteration then raises `Cancelled`, unless the answer was done first."""
        if not self._ending.done():
            self._loop.soon(self._dialogue.cancel)

    async def _wait_until(self, ready: Callable[[], object]) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not ready() and not self._ending.done():
            await self._changed.wait()
            self._changed = anyio.Event()

    async def _start(self) -> None:
        """Waits for a route. Only a prompt that got one joins the history."""
        await self._wait_until(lambda: len(self._updates) > 1)
        if len(self._updates) > 1:
            accepted = self._updates.popleft()
            assert isinstance(accepted, Accepted)
            self._transcript.add_prompt(accepted.prompt)
        elif isinstance(ending := self._ending.result(), Error):
            raise ending.exception()

    async def _next_event(self) -> Route | Progress | Token:
        await self._wait_until(lambda: self._updates)
        if self._updates:
            update = self._updates.popleft()
            assert not isinstance(update, Accepted)
            if isinstance(update, Token):
                self._transcript.add(update)
            return update
        self._note_ending()
        raise self.error or StopAsyncIteration

    def _note_ending(self) -> None:
        if self.error is None and self._result is None:
            ending = self._ending.result()
            if isinstance(ending, Error):
                self.error = ending.exception()
            elif any(isinstance(update, Token) for update in self._updates):
                self.error = Cancelled("the caller left before reading the whole answer", ending.closed)
            else:
                self._result = ending

    async def _stop(self) -> None:
        self.cancel()
        try:
            await wait_through_cancellation(self._ending)
        finally:
            if self._ending.done() and self._ending.exception() is None:
                self._note_ending()
            self._updates.clear()


@asynccontextmanager
async def open_stream(
    loop: Loop, dialogue: Dialogue, request: Generate, transcript: Transcript
) -> AsyncIterator[Stream]:
    stream = Stream(loop, dialogue, request, transcript)
    try:
        await stream._start()
        yield stream
    finally:
        await stream._stop()
