"""`connect`, and the swarm and sessions that it gives."""

import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Unpack

import msgspec
import trio

from peerd.client.dialogue import Dialogue
from peerd.client.entries import Entries
from peerd.client.known_entries import recall_entries, remember_entries
from peerd.client.remote_blocks import RemoteBlocks
from peerd.client.reply import Reply
from peerd.client.stream import OnWaiting, Stream, open_stream
from peerd.client.transcript import Transcript
from peerd.network.loop import Loop, open_loop, wait_through_cancellation
from peerd.network.switchboard import open_switchboard
from peerd.protocol.doctor.rehearsal import RehearsedFailure
from peerd.protocol.doctor.status import Status
from peerd.protocol.errors import InvalidRequest, Unreachable
from peerd.protocol.membership.invite import Invite, contacts_in, explain_unreachable, parse_invites
from peerd.protocol.membership.models import by_name, choose_model
from peerd.protocol.model import Manifest
from peerd.protocol.requests.chat import ChatMessage
from peerd.protocol.requests.options import (
    OptionArguments,
    Options,
    check_messages,
    check_number,
    check_options,
    check_prompt,
)
from peerd.protocol.wire.dialling import ask_for_swarm
from peerd.protocol.wire.links import Network
from peerd.protocol.wire.messages import (
    DHT_SERVICE,
    SESSION_SERVICE,
    Generate,
    GetStatus,
    GetSwarm,
    ListSessions,
    SessionInfo,
    Sessions,
    StatusReport,
    SwarmInfo,
)

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any] | ChatMessage]


def _new_id() -> str:
    return secrets.token_hex(6)


def _new_seed() -> int:
    return secrets.randbits(63)


def _request(
    session: str, prompt: Prompt | None, messages: Messages | None, options: Mapping[str, Any], seed: int
) -> Generate:
    if prompt is not None and messages is not None:
        raise InvalidRequest("give either a prompt or messages, not both")
    checked = check_options(options)
    return Generate(
        session,
        checked if checked.seed is not None else msgspec.structs.replace(checked, seed=seed),
        None if prompt is None else check_prompt(prompt, checked.suffix),
        None if messages is None else check_messages(messages),
    )


class Session:
    """A history whose cache stays reserved between calls. It runs one call at a time."""

    def __init__(self, loop: Loop, dialogue: Dialogue, max_length: int, seed: int) -> None:
        self.id = _new_id()
        self.max_length = max_length
        self._loop = loop
        self._dialogue = dialogue
        self._seed = seed
        self._transcript = Transcript()
        self._reply = Reply(Options())
        self._calling = self._closed = False

    @property
    def tokens(self) -> list[int]:
        """The prompts so far, and the tokens that the caller received."""
        return list(self._transcript.tokens)

    @asynccontextmanager
    async def generate(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        on_waiting: OnWaiting | None = None,
        **options: Unpack[OptionArguments],
    ) -> AsyncIterator[Stream]:
        """Appends `prompt`, if any, and goes on. `messages` are a whole chat, and replace the history."""
        if self._closed:
            raise InvalidRequest("this session's block has been left; open another with swarm.session()")
        if self._calling:
            raise InvalidRequest("a session runs one call at a time; leave the other call's block first")
        request = _request(self.id, prompt, messages, options, self._seed)
        transcript = Transcript() if messages else self._transcript
        request = transcript.continued_by(msgspec.structs.replace(request, max_length=self.max_length))
        reply = Reply(request.options)
        if prompt is None and messages is None:
            if self._reply.is_shaped_by(request.options):
                reply = self._reply
                request = msgspec.structs.replace(request, grammar=reply.grammar, form=reply.open_form)
            elif request.options.offered_tools or request.options.chat_template_kwargs:
                raise InvalidRequest("tools and chat_template_kwargs cannot change in a reply; give messages")
        self._calling = True
        try:
            async with open_stream(
                self._loop, self._dialogue, request, transcript, reply, on_waiting
            ) as stream:
                self._transcript, self._reply, self._seed = transcript, reply, request.options.seed or 0
                yield stream
        finally:
            self._calling = False

    async def _close(self) -> None:
        self._closed = True
        await wait_through_cancellation(self._loop.spawn(self._dialogue.release)[0])


class Swarm:
    """Any number of tasks may use it at once."""

    def __init__(self, loop: Loop, entries: Entries, manifest: Manifest, *, follows: bool = False) -> None:
        """One that `follows` sends requests that name no model to the default of the moment."""
        self.model = manifest.name
        self.manifest = manifest
        self.blocks = RemoteBlocks(loop, entries)
        self._loop = loop
        self._entries = entries
        self._follows = follows

    @asynccontextmanager
    async def generate(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        model: str | None = None,
        on_waiting: OnWaiting | None = None,
        **options: Unpack[OptionArguments],
    ) -> AsyncIterator[Stream]:
        """Completes text, token ids or chat `messages`. Entering the block waits for a route.

        `on_waiting` hears why, then and whenever the answer has to wait for another.
        """
        request = _request(_new_id(), prompt, messages, options, _new_seed())
        if prompt is None and messages is None:
            raise InvalidRequest("prompt is missing; give some text, token ids or messages")
        async with self._answer(request, on_waiting, model) as stream:
            yield stream

    def rehearse(
        self,
        prompt: Prompt,
        cut: RehearsedFailure | None,
        on_waiting: OnWaiting | None = None,
        **options: Unpack[OptionArguments],
    ) -> AbstractAsyncContextManager[Stream]:
        """Like `generate`, but this request alone loses a leg on the way. `swarmctl drill` is built on it."""
        request = _request(_new_id(), prompt, None, options, _new_seed())
        return self._answer(msgspec.structs.replace(request, cut=cut), on_waiting)

    def renewing(self, find_invites: Callable[[], Sequence[str]]) -> "Swarm":
        """From now on it calls `find_invites`, on a thread, whenever the swarm's key has changed."""

        async def new_key() -> bytes:
            return parse_invites(await trio.to_thread.run_sync(find_invites, abandon_on_cancel=True))[0].key

        self._entries.new_key = new_key
        return self

    async def models(self) -> list[str]:
        """The names of the models that the swarm serves now, its default first."""
        return list(by_name(await self._manifests()))

    async def _manifests(self) -> list[Manifest]:
        return (
            await self._loop.call(lambda: self._entries.ask(DHT_SERVICE, GetSwarm(), SwarmInfo))
        ).manifests

    async def _digest(self, model: str | None) -> str | None:
        if model is not None:
            return choose_model(model, await self._manifests()).digest
        return None if self._follows else self._entries.model

    async def _dialogue(self, model: str | None) -> Dialogue:
        dialogue = Dialogue(self._entries)
        dialogue.model = await self._digest(model)
        return dialogue

    @asynccontextmanager
    async def _answer(
        self, request: Generate, on_waiting: OnWaiting | None = None, model: str | None = None
    ) -> AsyncIterator[Stream]:
        dialogue = await self._dialogue(model)
        try:
            async with open_stream(
                self._loop, dialogue, request, Transcript(), Reply(request.options), on_waiting
            ) as stream:
                yield stream
        finally:
            self._loop.soon(dialogue.close)

    @asynccontextmanager
    async def session(
        self,
        max_length: int,
        *,
        model: str | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        on_waiting: OnWaiting | None = None,
    ) -> AsyncIterator[Session]:
        """Reserves room for `max_length` tokens, prompts included. `timeout` bounds the wait for it."""
        seed = _new_seed() if seed is None else check_number("seed", seed)
        max_length = check_number("max_length", max_length)
        session = Session(self._loop, await self._dialogue(model), max_length, seed)
        try:
            async with session.generate(
                max_new_tokens=0, timeout=timeout, on_waiting=on_waiting
            ) as reserving:
                await reserving.text()
            yield session
        finally:
            await session._close()

    async def status(self, model: str | None = None) -> Status:
        question = GetStatus(await self._digest(model))
        report = await self._loop.call(lambda: self._entries.ask(DHT_SERVICE, question, StatusReport))
        return report.status

    async def sessions(self) -> list[SessionInfo]:
        """The sessions that entered at the same peer as this client."""
        listing = await self._loop.call(lambda: self._entries.ask(SESSION_SERVICE, ListSessions(), Sessions))
        return listing.sessions


@asynccontextmanager
async def open_network(key: bytes) -> AsyncIterator[Network]:
    # libp2p takes half a second to import, which a mistyped invite or `--help` need not wait for.
    from peerd.network.identity import new_secret
    from peerd.network.p2p import open_transport

    async with open_transport(new_secret(), key) as transport, open_switchboard(transport) as network:
        yield network


async def _stay_connected(
    loop: Loop, invites: Sequence[Invite], model: str | None, ready: Callable[[Swarm], None]
) -> None:
    async with open_network(invites[0].key) as network:
        entries = Entries(network, contacts_in(invites))
        entries.learn(recall_entries(invites[0].key))
        try:
            swarm = await ask_for_swarm(network, entries.in_order(), entries.lose)
        except Unreachable as error:
            raise Unreachable(explain_unreachable(invites[0], error.message)) from None
        entries.learn(swarm.entries)
        remember_entries(invites[0].key, swarm.entries)
        manifest = swarm.manifest if model is None else choose_model(model, swarm.manifests)
        entries.model = manifest.digest
        ready(Swarm(loop, entries, manifest, follows=model is None))
        await trio.sleep_forever()


@asynccontextmanager
async def connect(invite: str | Sequence[str], *, model: str | None = None) -> AsyncIterator[Swarm]:
    """Reaches a swarm through one invite or several, at the first of their peers that answers.

    With `model`, calls that name none go to that one in place of the swarm's default.
    """
    invites = parse_invites(invite if isinstance(invite, list | tuple) else [invite])
    async with open_loop() as loop, loop.running(partial(_stay_connected, loop, invites, model)) as swarm:
        yield swarm
