"""The `Network` interface: links that carry messages into mailboxes."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import trio

from peerd.protocol import limits
from peerd.protocol.doctor.examination import Refusal
from peerd.protocol.errors import Internal, Unreachable
from peerd.protocol.membership.contact import Contact
from peerd.protocol.requests.events import Error
from peerd.protocol.waiting import ParkingSpace
from peerd.protocol.wire.flow import Lane, lane_of
from peerd.protocol.wire.keyring import Keyring
from peerd.protocol.wire.messages import LinkLost, Message, WireMessage

Reply = TypeVar("Reply")


class Link(Protocol):
    """Ordered messages in both directions. Nothing here waits, so nothing here can delay an ending."""

    @property
    def remote(self) -> str: ...

    def send(self, message: WireMessage) -> None:
        """Does nothing once the link is closed or lost."""

    def room(self, lane: Lane) -> int:
        """The bytes that `lane` of its connection still takes. Tensors are made only while there are some."""

    def on_room(self, lane: Lane, wake: Callable[[], object]) -> None:
        """Calls `wake` once, when a lane that is full has room again."""

    def discard(self) -> None:
        """Drops the messages that wait to be sent, so that the next one leaves at once."""

    def close(self, reason: str = "the link was closed") -> None:
        """The other side gets what was sent, then `LinkLost`. May be repeated."""

    def fail(self, reason: str) -> None:
        """Closes it, and also gives this side a `LinkLost`, after any messages that still wait."""


async def send_paced(link: Link, message: WireMessage) -> None:
    """Waits until the link has room for it."""
    lane = lane_of(message)
    while link.room(lane) <= 0:
        link.on_room(lane, (freed := trio.Event()).set)
        await freed.wait()
    await trio.lowlevel.checkpoint_if_cancelled()
    link.send(message)


class Mailbox:
    """A bounded queue with one reader. A link whose message finds it full is closed."""

    def __init__(self, take_at_once: Callable[[Link, Message], bool] | None = None) -> None:
        """While the reader waits, `take_at_once` may deal with a message in its place, and say so."""
        self._take_at_once = take_at_once
        self._letters: deque[tuple[Link, Message]] = deque()
        self._reader = ParkingSpace()

    def __len__(self) -> int:
        return len(self._letters)

    def offer(self, link: Link, message: Message) -> bool:
        """A `LinkLost` always fits: each link has only one."""
        if self._take_at_once and self._reader.task and self._take_at_once(link, message):
            return True
        if len(self._letters) >= limits.MAILBOX_MESSAGES and not isinstance(message, LinkLost):
            return False
        self._letters.append((link, message))
        self._reader.unpark()
        return True

    async def receive(self) -> tuple[Link, Message]:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._letters:
            await self._reader.park()
        return self._letters.popleft()


class Network(Protocol):
    @property
    def peer(self) -> str: ...

    @property
    def contact(self) -> Contact:
        """Where others can dial this peer now. Its addresses may change."""

    @property
    def keyring(self) -> Keyring:
        """A change takes effect at once: links with those who are no longer members are lost."""

    @property
    def refusals(self) -> Sequence[Refusal]: ...

    @property
    def sighted(self) -> Sequence[Contact]:
        """The members that have just made themselves known on a LAN."""

    async def probe(self, contact: Contact) -> float:
        """Dials afresh, whatever connections exist, and returns the seconds taken or raises `Unreachable`."""

    def open(self, contact: Contact, service: str, mailbox: Mailbox) -> Link:
        """Usable at once. A failure to connect arrives in the mailbox as `LinkLost`."""

    def serve(self, service: str, accept: Callable[[Link], Mailbox | None]) -> AbstractContextManager[None]:
        """Takes links to `service` inside the block, and closes those still open on leaving it.

        `accept` gives a new link's mailbox, or None to refuse it.
        """

    def sign(self, data: bytes) -> bytes: ...

    def verify(self, peer: str, data: bytes, signature: bytes) -> bool: ...

    async def discover(self, topic: str) -> Sequence[Contact]:
        """Offer this peer under `topic` and list others who did, dead ones included. May take seconds."""


async def ask(
    network: Network, contact: Contact, service: str, question: WireMessage, expected: type[Reply]
) -> Reply:
    """One question on a link of its own. Raises `SwarmError` if it is refused or the peer is lost."""
    mailbox = Mailbox()
    link = network.open(contact, service, mailbox)
    try:
        link.send(question)
        _, reply = await mailbox.receive()
    finally:
        link.close()
    if isinstance(reply, expected):
        return reply
    if isinstance(reply, LinkLost):
        raise Unreachable(reply.reason)
    if isinstance(reply, Error):
        raise reply.exception()
    raise Internal(f"peer {contact.peer} answered {type(question).__name__} with {type(reply).__name__}")
