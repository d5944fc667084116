"""What links need from the layer below: authenticated byte pipes, signatures and discovery."""

from collections.abc import Sequence
from typing import Protocol

from peerd.protocol.doctor.examination import Refusal
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.wire.keyring import Keyring

# A bulk channel begins with this, where any other connection has a random nonce.
BULK_GREETING = b"peerd/w1"


class PortInUse(SetupError):
    """Another program, or another peer, already listens on the port."""


class PipeBroken(Exception):
    """A pipe ended or could not be made. The message says why, in words fit for a user."""


class OtherKey(PipeBroken):
    """What answered a dial does not know the key that was shown."""


class Pipe(Protocol):
    """Ordered bytes to and from one who knows a key of the swarm. One task sends and one receives."""

    @property
    def remote(self) -> str: ...

    @property
    def key(self) -> bytes:
        """The one under which it was made, which may be a former one."""

    async def send(self, data: bytes) -> None:
        """Waits while the other side is not reading. After a cancelled call, only `close` is safe."""

    def start_sending(self, data: bytes) -> bool:
        """The part of `send` that never waits or raises. After False, `finish_sending` must come next."""

    async def finish_sending(self) -> None:
        """The rest of it, if there is any."""

    async def receive(self) -> bytes:
        """Some bytes, never none. After a cancelled call, only `close` is safe."""

    def close(self) -> None:
        """Returns at once, and may be repeated. Bytes already sent still reach a live peer."""


class Nearby(Protocol):
    """The members that made themselves known on a LAN."""

    @property
    def sighted(self) -> Sequence[Contact]:
        """Those of the last few seconds."""

    def locate(self, contact: Contact) -> Contact:
        """Adds the addresses that it gave there."""


class Transport(Protocol):
    @property
    def peer(self) -> str: ...

    @property
    def keyring(self) -> Keyring: ...

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Where others can dial this peer now. A client has none."""

    @property
    def refusals(self) -> Sequence[Refusal]:
        """The latest few who dialled this peer without the swarm's key."""

    async def dial(self, contact: Contact, key: bytes | None = None) -> Pipe:
        """Tries all the addresses. Gives up after `limits.DIAL_SECONDS` without an answer."""

    async def accept(self) -> Pipe: ...

    def sign(self, data: bytes) -> bytes: ...

    def verify(self, peer: str, data: bytes, signature: bytes) -> bool:
        """False, never an exception, for malformed arguments."""

    async def discover(self, topic: str) -> Sequence[Contact]:
        """Offer this peer under `topic` and list others who did, dead ones included. May take seconds."""
