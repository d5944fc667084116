"""What links need from the layer below: authenticated byte pipes, signatures and discovery."""

from collections.abc import Sequence
from typing import Protocol

from peerd.protocol.doctor.examination import Refusal
from peerd.protocol.errors import SetupError
from peerd.protocol.membership.contact import Address, Contact

# A bulk channel begins with this, where any other connection has a random nonce.
BULK_GREETING = b"peerd/w1"


class PortInUse(SetupError):
    """Another program, or another peer, already listens on the port."""


class PipeBroken(Exception):
    """A pipe ended or could not be made. The message says why, in words fit for a user."""


class Pipe(Protocol):
    """Ordered bytes to and from one member of the swarm. One task sends and one receives."""

    @property
    def remote(self) -> str: ...

    async def send(self, data: bytes) -> None:
        """Waits while the other side is not reading. After a cancelled call, only `close` is safe."""

    async def receive(self) -> bytes:
        """Some bytes, never none. After a cancelled call, only `close` is safe."""

    def close(self) -> None:
        """Returns at once, and may be repeated. Bytes already sent still reach a live peer."""


class Transport(Protocol):
    @property
    def peer(self) -> str: ...

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Where others can dial this peer now. A client has none."""

    @property
    def refusals(self) -> Sequence[Refusal]:
        """The latest few who dialled this peer without the swarm's key."""

    async def dial(self, contact: Contact) -> Pipe:
        """Tries all the addresses. Gives up after `limits.DIAL_SECONDS` without an answer."""

    async def accept(self) -> Pipe: ...

    def sign(self, data: bytes) -> bytes: ...

    def verify(self, peer: str, data: bytes, signature: bytes) -> bool:
        """False, never an exception, for malformed arguments."""

    async def discover(self, topic: str) -> Sequence[Contact]:
        """Offer this peer under `topic` and list others who did, dead ones included. May take seconds."""
