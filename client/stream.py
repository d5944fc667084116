"""One answer, as its caller reads it."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

from peerd.client.dialogue import Dialogue, Update
from peerd.client.reply import Reply
from peerd.client.transcript import Transcript
from peerd.network.loop import Loop, threadsafe, wait_through_cancellation
from peerd.protocol.errors import Cancelled, SwarmError
from peerd.protocol.requests.chat import ChatMessage, Part
from peerd.protocol.requests.events import Done, Error, Progress, PromptScores, Route, Token, Waiting
from peerd.protocol.wire.messages import Accepted, Generate

Item = TypeVar("Item")
OnWaiting = Callable[[Waiting], None]


class _Iterator(Generic[Item]):
    """Not a generator, so that leaving a loop early needs no clean-up."""

    def __init__(self, take: Callable[[], Awaitable[Item]]) -> None:
        self._take = take

    def __aiter__(self) -> "_Iterator[Item]":
        return self

    async def __anext__(self) -> Item:
        return await self._take()


class Stream:
    """Iterate over it for tokens, over `events()` for all that is reported, or over `parts()`.

    Once it has ended, `result` or `error` says how. Leaving the block early ends it in `Cancelled`.
    """

    def __init__(
        self,
        loop: Loop,
        dialogue: Dialogue,
        request: Generate,
        transcript: Transcript,
        reply: Reply,
        on_waiting: OnWaiting | None,
    ) -> None:
        self.session = request.session
        self.error: SwarmError | None = None
        self._result: Done | None = None
        self._loop = loop
        self._dialogue = dialogue
        self._transcript = transcript
        self._reply = reply
        self._parts: deque[Part] = deque()
        self._goes_on = request.max_length is not None
        self._updates: deque[Update] = deque()
        self._on_waiting = on_waiting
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

    @property
    def message(self) -> ChatMessage:
        """The assistant's turn, to append to `messages`. It is there once `result` is."""
        return self._reply.message(self.result.finish_reason)

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Token:
        while not isinstance(event := await self._next_event(), Token):
            pass
        return event

    def events(self) -> AsyncIterator[Route | Progress | PromptScores | Token]:
        return _Iterator(self._next_event)

    def parts(self) -> AsyncIterator[Part]:
        """The reply as content, reasoning and tool calls."""
        return _Iterator(self._next_part)

    def take_parts(self) -> list[Part]:
        """The parts of the tokens read so far that have not been taken, for a reader of `events()`."""
        parts, self._parts = list(self._parts), deque()
        return parts

    async def _next_part(self) -> Part:
        while not self._parts:
            await anext(self)
        return self._parts.popleft()

    async def text(self) -> str:
        """Reads the rest of the stream, and returns the whole answer."""
        async for _ in self:
            pass
        return self.result.text

    def cancel(self) -> None:
        """Ends the request in order. Iteration then raises `Cancelled`, unless the answer was done first."""
        if not self._ending.done():
            self._loop.soon(self._dialogue.cancel)

    async def _has_update(self) -> bool:
        """Waits for the next update, and passes on the reasons for waiting. False after the last."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        while True:
            ended = self._ending.done()  # read first: updates come from another thread
            if not self._updates:
                if ended:
                    return False
                await self._changed.wait()
                self._changed = anyio.Event()
            elif isinstance(waiting := self._updates[0], Waiting):
                self._updates.popleft()
                if self._on_waiting:
                    self._on_waiting(waiting)
            else:
                return True

    async def _start(self) -> None:
        """Waits for a route. Only a prompt that got one joins the history."""
        accepted = self._updates.popleft() if await self._has_update() else None
        if await self._has_update():
            assert isinstance(accepted, Accepted)
            self._transcript.add_prompt(accepted.prompt)
            self._reply.accept(accepted)
        elif isinstance(ending := self._ending.result(), Error):
            raise ending.exception()

    async def _next_event(self) -> Route | Progress | PromptScores | Token:
        if await self._has_update():
            update = self._updates.popleft()
            assert not isinstance(update, Accepted | Waiting)
            if isinstance(update, Token):
                self._transcript.add(update)
                self._parts += self._reply.add(update, may_go_on=self._goes_on)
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
    loop: Loop,
    dialogue: Dialogue,
    request: Generate,
    transcript: Transcript,
    reply: Reply,
    on_waiting: OnWaiting | None = None,
) -> AsyncIterator[Stream]:
    stream = Stream(loop, dialogue, request, transcript, reply, on_waiting)
    try:
        await stream._start()
        yield stream
    finally:
        await stream._stop()
