"""The async client, for asyncio and trio. See `docs/client.md`."""

from peerd.client.stream import Stream
from peerd.client.swarm import Session, Swarm, connect
from peerd.protocol.errors import (
    Busy,
    Cancelled,
    ClosedLeg,
    DeadlineExceeded,
    Internal,
    InvalidRequest,
    NoRoute,
    SwarmError,
    TooLong,
    Unreachable,
)
from peerd.protocol.events import Done, Progress, Route, Token, Waiting
from peerd.protocol.status import Status

__all__ = [
    "Busy",
    "Cancelled",
    "ClosedLeg",
    "DeadlineExceeded",
    "Done",
    "Internal",
    "InvalidRequest",
    "NoRoute",
    "Progress",
    "Route",
    "Session",
    "Status",
    "Stream",
    "Swarm",
    "SwarmError",
    "Token",
    "TooLong",
    "Unreachable",
    "Waiting",
    "connect",
]
