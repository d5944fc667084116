"""What every actor of a peer is given."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from structlog.typing import FilteringBoundLogger

from peerd.protocol.membership.contact import Contact
from peerd.protocol.model import ModelInfo
from peerd.protocol.wire.links import Link, Mailbox, Network
from peerd.protocol.wire.messages import DHT_SERVICE

Result = TypeVar("Result")


class Offload(Protocol):
    """Runs a blocking function off the loop."""

    async def __call__(self, function: Callable[[], Result], /) -> Result: ...


# Where to compile schemas of so many bytes.
Compilers = Callable[[int], Offload]


@dataclass(frozen=True)
class World:
    network: Network
    model: ModelInfo
    random: random.Random
    log: FilteringBoundLogger
    name: str | None = None
    state_dir: str | None = None
    received_weight_bytes: Callable[[], int] = lambda: 0

    @property
    def contact(self) -> Contact:
        return self.network.contact

    def link_to_dht(self, mailbox: Mailbox) -> Link:
        return self.network.open(self.contact, DHT_SERVICE, mailbox)

    def jitter(self, seconds: float) -> float:
        return seconds * self.random.uniform(0.5, 1.5)
