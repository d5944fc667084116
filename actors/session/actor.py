"""The session actor. It takes clients' requests, with one child task for each client link."""

import trio

from peerd.actors.session.computation import Computation
from peerd.actors.session.entry import Entry, EntrySettings
from peerd.actors.session.generation import Generation
from peerd.actors.session.route import CurrentRoute
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.errors import Busy, Cancelled, InvalidRequest, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import entries_among
from peerd.protocol.requests.events import Error
from peerd.protocol.requests.hidden_states import Compute, Rows
from peerd.protocol.wire.links import Link, Mailbox
from peerd.protocol.wire.messages import (
    SESSION_SERVICE,
    Cancel,
    CancelSession,
    Confirmed,
    EntryLoad,
    Generate,
    LinkLost,
    ListSessions,
    Release,
    Sessions,
    SwarmInfo,
    View,
    Watch,
)

_BY_OWNER = "the peer's owner cancelled the session"
_DRAIN_CHECK_SECONDS = 0.1

AnyCall = Generation | Computation


class _Session:
    """What one client link owns: its latest call, and the reservations kept between calls."""

    def __init__(self, entry: Entry, link: Link) -> None:
        self.link = link
        self.mailbox = Mailbox()
        self.route = CurrentRoute(entry)
        self.call: AnyCall | None = None
        self.over = trio.Event()
        self.rest = trio.CancelScope()  # of the watch over its reservations between calls
        self._unwatched: trio.Event | None = None

    @property
    def running(self) -> AnyCall | None:
        return self.call if self.call and not self.call.ended.is_set() else None

    def start(self, call: AnyCall, nursery: trio.Nursery) -> None:
        self.call, self.rest, self._unwatched = call, trio.CancelScope(), trio.Event()
        nursery.start_soon(self._run, call, self._unwatched, name="call")

    async def _run(self, call: AnyCall, unwatched: trio.Event) -> None:
        await call.run()
        with self.rest:
            await self.route.rest()
        unwatched.set()

    async def rouse(self) -> None:
        """Ends the rest, since the route has one reader at a time."""
        self.rest.cancel()
        if self._unwatched is not None:
            await self._unwatched.wait()


class SessionActor:
    def __init__(self, world: World, settings: EntrySettings) -> None:
        self._world = world
        self._mailbox = Mailbox()
        self._dht = world.link_to_dht(self._mailbox)
        self.entry = Entry(world, settings, self._dht)
        self._sessions: list[_Session] = []  # those that have made a call
        self._nursery: trio.Nursery | None = None
        self._draining = False
        self._entries: list[Contact] = []  # as clients last heard

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with self._world.network.serve(SESSION_SERVICE, self._accept):
            async with trio.open_nursery() as nursery:
                try:
                    self._report()
                    self._dht.send(Watch())
                    await self._follow_view()
                    self._nursery = nursery
                    task_status.started()
                    while True:
                        await self._follow_view()
                finally:
                    self._nursery = None
                    self._dht.close()

    async def drain(self, seconds: float) -> bool:
        """Returns True once this actor can stop without failing a call, or False after `seconds`."""
        self._draining = True
        try:
            deadline = trio.current_time() + seconds
            while not (others := self._other_entries()) and any(s.running for s in self._sessions):
                if trio.current_time() >= deadline:
                    return False
                await trio.sleep(_DRAIN_CHECK_SECONDS)
        finally:
            self._draining = False
        for session in self._sessions:
            session.link.send(SwarmInfo(self._world.model.manifest, others))
        return True

    def _other_entries(self) -> list[Contact]:
        return entries_among(
            [record for record in self.entry.live if record.peer != self._world.contact.peer]
        )

    async def _follow_view(self) -> None:
        _, message = await self._mailbox.receive()
        assert isinstance(message, View), "the DHT actor outlives this one"
        self.entry.see(message.live)
        if (entries := entries_among(message.live)) != self._entries:
            self._entries = entries
            for session in self._sessions:
                if session.running:  # a long answer may outlive all the entries that it began with
                    session.link.send(SwarmInfo(self._world.model.manifest, entries))

    def _report(self) -> None:
        self._dht.send(EntryLoad(len(self._sessions)))

    def _accept(self, link: Link) -> Mailbox | None:
        # Links that make no call, such as `swarmctl sessions`, get as much room again.
        if self._nursery is None or len(self._nursery.child_tasks) >= 2 * limits.SESSIONS:
            return None
        session = _Session(self.entry, link)
        self._nursery.start_soon(self._serve, session, name="session")
        return session.mailbox

    async def _serve(self, session: _Session) -> None:
        try:
            async with trio.open_nursery() as nursery:
                reason = await self._converse(session, nursery)
                if session.running:
                    session.running.interrupt(Cancelled(reason))
                session.rest.cancel()
        finally:
            with trio.CancelScope(shield=True):
                await self._release(session)
            session.link.close()
            session.over.set()

    async def _converse(self, session: _Session, nursery: trio.Nursery) -> str:
        """Returns why the conversation is over."""
        link = session.link
        while True:
            sender, message = await session.mailbox.receive()
            match message:
                case Generate() | Compute() if not session.running:
                    await session.rouse()
                    self._start_call(session, message, nursery)
                case Rows() if isinstance(session.call, Computation):
                    session.call.take(message)
                case Cancel():
                    if session.running:
                        session.running.interrupt(Cancelled("the caller cancelled the request"))
                case Release() if not session.running:
                    await session.rouse()
                    await self._release(session)
                    link.send(Confirmed())
                case ListSessions():
                    link.send(Sessions([other.call.describe() for other in self._sessions if other.call]))
                case CancelSession() if sender is not link:
                    if not session.running:  # its next call is to hear of it
                        link.send(Error.of(Cancelled(_BY_OWNER)))
                    return _BY_OWNER
                case CancelSession() if link.remote == self._world.contact.peer:
                    await self._cancel_others(link, message)
                case LinkLost(reason):
                    return f"the client is gone: {reason}"
                case _:
                    return f"the client sent {type(message).__name__} out of turn"

    def _start_call(self, session: _Session, request: Generate | Compute, nursery: trio.Nursery) -> None:
        if session not in self._sessions:
            if self._draining:
                session.link.send(Error.of(Unreachable("the entry peer is stopping")))
                return
            if len(self._sessions) >= limits.SESSIONS:
                session.link.send(
                    Error.of(Busy(f"this entry has {limits.SESSIONS} sessions; try again later"))
                )
                return
            self._sessions.append(session)
            self._report()
        parts = self.entry, session.link, session.route
        call = Generation(*parts, request) if isinstance(request, Generate) else Computation(*parts, request)
        session.start(call, nursery)

    async def _release(self, session: _Session) -> None:
        if session.call is not None and session in self._sessions:
            await session.route.close(self._world.log.bind(session=session.call.request.session))
            self._sessions.remove(session)
            self._report()
            self.entry.wake_first()

    async def _cancel_others(self, link: Link, order: CancelSession) -> None:
        victims = [s for s in self._sessions if s.call and s.call.request.session == order.session]
        for victim in victims:
            victim.mailbox.offer(link, order)
        for victim in victims:
            await victim.over.wait()
        unknown = InvalidRequest(
            f"this peer has no session {order.session!r}; `swarmctl sessions` lists them"
        )
        link.send(Confirmed() if victims else Error.of(unknown))
