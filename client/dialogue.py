"""A client's side of one session, which outlives any entry. It runs on trio, over any `Network`."""

import math
from collections.abc import Callable
from typing import Protocol

import msgspec
import trio

from peerd.client.entries import Entries
from peerd.client.transcript import Transcript
from peerd.protocol import limits
from peerd.protocol.doctor.rehearsal import RehearsedFailure
from peerd.protocol.errors import Cancelled, ClosedLeg, DeadlineExceeded, SwarmError, Unreachable
from peerd.protocol.membership.contact import short_id
from peerd.protocol.membership.keys import OUTDATED
from peerd.protocol.requests.events import (
    Done,
    Error,
    FinishReason,
    Progress,
    PromptScores,
    Route,
    Token,
    Waiting,
)
from peerd.protocol.requests.hidden_states import Compute
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import (
    SESSION_SERVICE,
    Accepted,
    Cancel,
    Confirmed,
    Generate,
    LinkLost,
    Message,
    Release,
    SwarmInfo,
    WireMessage,
)

Update = Accepted | Waiting | Route | Progress | PromptScores | Token

_RETRY_SECONDS = 0.25


class Exchange(Protocol):
    """One call's state, which lets it go on at another entry."""

    deadline: float

    @property
    def advance(self) -> int:
        """Grows whenever the call makes progress."""

    @property
    def finish(self) -> FinishReason | None:
        """Set if only the ending is still to come."""

    def remaining(self) -> Generate | Compute: ...

    def receive(self, message: Message) -> WireMessage | None:
        """Returns what to answer, if anything."""

    def whole(self, done: Done) -> Done: ...

    def without_entry(self, error: SwarmError) -> Done | Error: ...


class _Call:
    """What a call has received so far, from any number of entries."""

    def __init__(self, request: Generate, emit: Callable[[Update], None]) -> None:
        self._request = request
        self._emit = emit
        self._transcript = Transcript.before(request)
        self._accepted = False
        self._pieces: list[str] = []
        self._progress = 0
        self._scored = self._unscored = 0
        self._stop_string: str | None = None
        self._route: Route | None = None
        self.finish: FinishReason | None = None
        self.deadline = trio.current_time() + (request.options.timeout or math.inf)

    @property
    def advance(self) -> int:
        return self._progress + len(self._pieces) + self._scored

    def remaining(self) -> Generate:
        """The part of the request that is still to be answered."""
        options = self._request.options
        if options.timeout is not None:
            options = msgspec.structs.replace(options, timeout=max(self.deadline - trio.current_time(), 1e-9))
        for name in ("max_new_tokens", "token_ceiling"):
            if (limit := getattr(options, name)) is not None:
                options = msgspec.structs.replace(options, **{name: limit - len(self._pieces)})
        if self._accepted and not self._unscored:
            options = msgspec.structs.replace(options, prompt_logprobs=None)
        cut, received = self._request.cut, len(self._pieces)
        cut = RehearsedFailure(cut.block, cut.after - received) if cut and cut.after > received else None
        request = msgspec.structs.replace(
            self._request, options=options, resumed=self._route is not None, cut=cut
        )
        if self._accepted:
            request = self._transcript.continued_by(
                msgspec.structs.replace(request, prompt=None, messages=None, unscored=self._unscored)
            )
        return request

    def receive(self, update: Message) -> None:
        match update:
            case Accepted() if self._accepted:
                return
            case Accepted():
                self._accepted = True
                self._request = msgspec.structs.replace(
                    self._request, grammar=update.grammar, adapter_digest=update.adapter_digest
                )
                if update.prompt:
                    self._request = msgspec.structs.replace(self._request, form=update.form)
                if self._request.options.prompt_logprobs is not None:
                    self._unscored = len(update.prompt)
                self._transcript.add_prompt(update.prompt)
            case PromptScores():
                self._scored += len(update.tokens)
                self._unscored -= len(update.tokens)
            case Route():
                self._route = update
            case Progress() if self._pieces or update.done <= self._progress:
                return
            case Progress():
                self._progress = update.done
            case Token():
                self._transcript.add(update)
                self._pieces.append(update.text)
                self.finish, self._stop_string = update.finish, update.stop_string
            case Waiting():
                pass
            case _:
                return
        self._emit(update)

    def whole(self, done: Done) -> Done:
        """The last entry knows only its own part of the answer."""
        prompt_tokens = len(self._transcript.tokens) - len(self._pieces)
        return msgspec.structs.replace(
            done,
            text="".join(self._pieces),
            prompt_tokens=prompt_tokens,
            completion_tokens=len(self._pieces),
            cached_tokens=min(done.cached_tokens, prompt_tokens),
            stop_string=self._stop_string,
        )

    def without_entry(self, error: SwarmError) -> Done | Error:
        """The ending when no entry gives one. The legs free themselves, but nobody can confirm it."""
        closed = [ClosedLeg(leg.peer, False) for leg in reversed(self._route.legs)] if self._route else []
        if self.finish:
            return self.whole(Done(self.finish, "", 0, 0, closed))
        return Error(error.code, error.message, closed)


class Dialogue:
    """Makes one call at a time. A link, and with it any reservation, is kept until `close`."""

    def __init__(self, entries: Entries) -> None:
        self.model = entries.model  # None stands for the default, until an entry has said which that is
        self._entries = entries
        self._mailbox = Mailbox()
        self._link: Link | None = None
        self._key = b""  # under which the link was opened
        self._cancelled = False
        self._reading = trio.Lock()  # the mailbox has one reader at a time

    def cancel(self) -> None:
        """Asks the running call to end. It still returns its ending."""
        self._cancelled = True
        if self._link is not None:
            self._link.send(Cancel())

    def rearm(self) -> None:
        """Forgets an earlier call's cancellation."""
        self._cancelled = False

    async def call(self, request: Generate, emit: Callable[[Update], None]) -> Done | Error:
        return await self.exchange(_Call(request, emit))

    async def exchange(self, call: Exchange) -> Done | Error:
        async with self._reading:
            return await self._see_through(call)

    async def _see_through(self, call: Exchange) -> Done | Error:
        tried: set[str] = set()
        give_up, advance = math.inf, -1
        while not self._cancelled:
            if self._link is None:
                contact = self._entries.in_order()[0]
                self._mailbox, self._key = Mailbox(), self._entries.network.keyring.key
                self._link = self._entries.network.open(contact, SESSION_SERVICE, self._mailbox)
            entry, key = self._link.remote, self._key
            lost = sorted(tried - {entry})[: limits.ENTRIES_OFFERED]
            self._link.send(msgspec.structs.replace(call.remaining(), lost=lost, model=self.model))
            ending = await self._listen(call)
            if not isinstance(ending, LinkLost):
                return ending
            self.close()
            if ending.reason == OUTDATED and not call.finish:
                if await self._entries.renew(key):
                    continue
                return call.without_entry(Unreachable(OUTDATED))
            self._entries.lose(entry)
            now = trio.current_time()
            if call.advance > advance:
                tried, give_up, advance = set(), now + limits.MISSING_BLOCKS_SECONDS, call.advance
            tried.add(entry)
            if call.finish or now >= call.deadline:
                return call.without_entry(DeadlineExceeded("the request was not done within its timeout"))
            if self._entries.in_order()[0].peer in tried:
                if now >= give_up:
                    last = f"{short_id(entry)}: {ending.reason}"
                    return call.without_entry(Unreachable(f"no entry answers; {last}"))
                await trio.sleep(_RETRY_SECONDS)
        return call.without_entry(Cancelled("the caller cancelled the request"))

    async def _listen(self, call: Exchange) -> Done | Error | LinkLost:
        while True:
            link, message = await self._mailbox.receive()
            match message:
                case Error() if message.code == Unreachable.code:
                    return LinkLost(message.message)
                case Done():
                    return call.whole(message)
                case Error() | LinkLost():
                    return message
                case SwarmInfo():
                    self._entries.learn(message.entries)
                case Accepted():
                    self.model = message.model or self.model
                    self._entries.learn(message.entries)
                    call.receive(message)
                case _ if (reply := call.receive(message)) is not None:
                    link.send(reply)

    async def release(self) -> None:
        """Ends any running call. Returns once the kept reservations are free, or their entry is lost."""
        self.cancel()
        async with self._reading:
            if self._link is not None:
                self._link.send(Release())
                while not isinstance((await self._mailbox.receive())[1], Confirmed | LinkLost):
                    pass
            self.close()

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None
