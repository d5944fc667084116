"""Every way in which a request, or the start of a peer, can fail."""

from collections.abc import Sequence
from typing import ClassVar

import msgspec

# msgspec reports bad UTF-8 and deep nesting with Python's own exceptions.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class ClosedLeg(msgspec.Struct, frozen=True):
    """One leg in an ending. An unconfirmed leg frees itself when its entry falls silent."""

    peer: str
    confirmed: bool


class SetupError(Exception):
    """A peer cannot start as asked. The message names the cause and the way out."""


class DoesNotFit(SetupError):
    """The blocks need more memory than the peer may use."""


class ShutOut(SetupError):
    """The swarm has a key that this peer lacks, so starting it again cannot help."""


class OtherModel(SetupError):
    """The model given is not the one that the swarm serves."""


class SwarmError(Exception):
    """The one typed error that ends a request."""

    code: ClassVar[str] = "internal"
    callers_fault: ClassVar[bool] = False

    def __init__(self, message: str, closed: Sequence[ClosedLeg] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.closed = list(closed)


class InvalidRequest(SwarmError):
    code = "invalid_request"
    callers_fault = True


class TooLong(SwarmError):
    code = "too_long"
    callers_fault = True


class Busy(SwarmError):
    code = "busy"


class NoRoute(SwarmError):
    code = "no_route"


class DeadlineExceeded(SwarmError):
    code = "deadline_exceeded"


class Cancelled(SwarmError):
    code = "cancelled"


class Unreachable(SwarmError):
    code = "unreachable"


class Internal(SwarmError):
    code = "internal"


def error_for(code: str, message: str, closed: Sequence[ClosedLeg] = ()) -> SwarmError:
    """The exception for a code off the wire. A newer peer's unknown code becomes `Internal`."""
    kinds = (InvalidRequest, TooLong, Busy, NoRoute, DeadlineExceeded, Cancelled, Unreachable)
    return next((kind for kind in kinds if kind.code == code), Internal)(message, closed)
