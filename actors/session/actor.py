"""The session actor. It takes clients' requests, with one child task for each client link."""

from weakref import WeakValueDictionary

import trio

from peerd.actors.session.catalogue import Catalogue
from peerd.actors.session.computation import Computation
from peerd.actors.session.entry import Entry
from peerd.actors.session.generation import Generation
from peerd.actors.session.route import CurrentRoute
from peerd.actors.world import World
from peerd.protocol import limits
from peerd.protocol.errors import Busy, Cancelled, InvalidRequest, SwarmError, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.membership.records import PeerRecord, entries_among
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
_ON_THE_WAY_SECONDS = 1.0  # of a request whose sender has not heard of a new default

AnyCall = Generation | Computation


class _Session:
    """What one client link owns: its latest call, and the reservations kept between calls."""

    entry: Entry  # these two from its first call on
    route: CurrentRoute

    def __init__(self, link: Link) -> None:
        self.link = link
        self.mailbox = Mailbox()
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
    def __init__(self, world: World, catalogue: Catalogue) -> None:
        self._world = world
        self._catalogue = catalogue
        self._mailbox = Mailbox()
        self._dht = world.link_to_dht(self._mailbox)
        self._live: list[PeerRecord] = []
        self._models: WeakValueDictionary[str, Entry] = WeakValueDictionary()  # open, or still in use
        self._open: list[Entry] = []
        self._sessions: list[_Session] = []  # those that have made a call
        self._nursery: trio.Nursery | None = None
        self._draining = False
        self._entries: list[Contact] = []  # as clients last heard

    @property
    def entry(self) -> Entry:
        """That of the default model."""
        return self._entry_of(self._catalogue.default)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with self._world.network.serve(SESSION_SERVICE, self._accept):
            async with trio.open_nursery() as nursery:
                try:
                    self._report()
                    self._dht.send(Watch())
                    await self._follow_view()
                    self._nursery = nursery
                    nursery.start_soon(self._finish_earlier_calls)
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
            session.link.send(SwarmInfo(session.entry.world.model.manifest, others))
        return True

    def _other_entries(self) -> list[Contact]:
        return [contact for contact in entries_among(self._live) if contact.peer != self._world.contact.peer]

    def _entry_of(self, digest: str) -> Entry:
        if (entry := self._models.get(digest)) is None:
            if digest not in self._catalogue.models:  # another entry may have opened it
                raise Unreachable("this peer takes no requests for that model; `swarmctl status` lists them")
            entry = self._models[digest] = Entry(*self._catalogue.models[digest], self._dht)
            entry.see(self._live)
            self._open = [each for each in self._models.values() if each.digest in self._catalogue.models]
        return entry

    async def _finish_earlier_calls(self) -> None:
        """Tells the followers when they may leave the models that are no longer the default."""
        catalogue = self._catalogue
        while True:
            await catalogue.until(lambda: catalogue.state.finishing)
            default = catalogue.state.default
            await trio.sleep(_ON_THE_WAY_SECONDS)
            earlier = [s.running for s in self._sessions if s.running and s.entry.digest != catalogue.default]
            with trio.move_on_after(limits.FINISH_SECONDS):
                for call in earlier:
                    await call.ended.wait()
            catalogue.report(finishing=catalogue.state.default != default)

    async def _follow_view(self) -> None:
        _, message = await self._mailbox.receive()
        assert isinstance(message, View), "the DHT actor outlives this one"
        self._live = message.live
        for entry in list(self._models.values()):
            entry.see(message.live)
        if (entries := entries_among(message.live)) != self._entries:
            self._entries = entries
            for session in self._sessions:
                if session.running:  # a long answer may outlive all the entries that it began with
                    session.link.send(SwarmInfo(session.entry.world.model.manifest, entries))

    def _report(self) -> None:
        self._dht.send(EntryLoad(len(self._sessions)))

    def _accept(self, link: Link) -> Mailbox | None:
        # Links that make no call, such as `swarmctl sessions`, get as much room again.
        if self._nursery is None or len(self._nursery.child_tasks) > 2 * limits.SESSIONS:
            return None
        session = _Session(link)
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
        try:
            if session not in self._sessions:
                self._begin(session, request)
            elif request.model not in (None, session.entry.digest):
                raise InvalidRequest("a session keeps its model; open another session for another")
        except SwarmError as error:
            session.link.send(Error.of(error))
            return
        parts = session.entry, session.link, session.route
        call = Generation(*parts, request) if isinstance(request, Generate) else Computation(*parts, request)
        session.start(call, nursery)

    def _begin(self, session: _Session, request: Generate | Compute) -> None:
        if self._draining:
            raise Unreachable("the entry peer is stopping")
        if len(self._sessions) >= limits.SESSIONS:
            raise Busy(f"this entry has {limits.SESSIONS} sessions; try again later")
        goes_on = isinstance(request, Compute) or request.history
        if goes_on and request.model is None and self._catalogue.newest.serial > 0:
            raise InvalidRequest(
                "the swarm has changed its model, and this client cannot name one; upgrade it"
            )
        session.entry = self._entry_of(request.model or self._catalogue.require_default())
        session.route = CurrentRoute(session.entry)
        self._sessions.append(session)
        self._report()

    async def _release(self, session: _Session) -> None:
        if session.call is not None and session in self._sessions:
            await session.route.close(self._world.log.bind(session=session.call.request.session))
            self._sessions.remove(session)
            self._report()
            session.entry.wake_first()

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
