"""The async client, for asyncio and trio. See `docs/client.md`."""

from peerd.client.stream import Stream
from peerd.client.swarm import Session, Swarm, connect
from peerd.protocol.doctor.status import Status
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
from peerd.protocol.requests.chat import (
    CallArguments,
    CallStarted,
    ChatMessage,
    Content,
    Part,
    Reasoning,
    Tool,
    ToolCall,
)
from peerd.protocol.requests.events import Done, Progress, PromptScores, Route, Token, Waiting

__all__ = [
    "Busy",
    "CallArguments",
    "CallStarted",
    "Cancelled",
    "ChatMessage",
    "ClosedLeg",
    "Content",
    "DeadlineExceeded",
    "Done",
    "Internal",
    "InvalidRequest",
    "NoRoute",
    "Part",
    "Progress",
    "PromptScores",
    "Reasoning",
    "Route",
    "Session",
    "Status",
    "Stream",
    "Swarm",
    "SwarmError",
    "Token",
    "TooLong",
    "Tool",
    "ToolCall",
    "Unreachable",
    "Waiting",
    "connect",
]
