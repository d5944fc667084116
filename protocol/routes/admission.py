"""Decides how long a session may grow, and whose turn it is to reserve."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from peerd.protocol import limits
from peerd.protocol.errors import Busy, TooLong
from peerd.protocol.routes.routing import Holder, longest_session


class Demand(NamedTuple):
    prompt_tokens: int
    max_new_tokens: int | None
    max_length: int | None  # of a session that keeps its reservation between calls
    token_ceiling: int | None = None

    @property
    def least(self) -> int:
        """The fewest tokens that the call must have room for."""
        return self.prompt_tokens + (1 if self.max_new_tokens is None else self.max_new_tokens)

    @property
    def open_ended(self) -> bool:
        return self.max_length is None and self.max_new_tokens is None

    @property
    def remedy(self) -> str:
        return (
            "shorten the prompt"
            if self.max_new_tokens is None and self.max_length is None
            else "ask for fewer"
        )

    def __str__(self) -> str:
        if self.max_length is not None and self.least <= self.max_length:
            return f"a session with max_length {self.max_length}"
        if self.max_new_tokens == 0:
            return f"a sequence of {self.prompt_tokens} tokens"
        if self.max_new_tokens is None:
            return f"a prompt of {self.prompt_tokens} tokens, with one new token,"
        tokens = "token" if self.prompt_tokens == 1 else "tokens"
        return (
            f"{self.prompt_tokens} prompt {tokens} plus max_new_tokens {self.max_new_tokens} ({self.least})"
        )


def check_length(demand: Demand, context: int, entry_limit: int) -> None:
    """Refuses what no set of peers could serve through this entry."""
    needed = demand.max_length or demand.least
    if demand.least > needed:
        raise TooLong(f"{demand} is over this session's max_length of {needed}; open it with a larger one")
    if needed > context:
        raise TooLong(f"{demand} is over the model's context of {context} tokens; {demand.remedy}")
    if needed > entry_limit:
        raise TooLong(
            f"{demand} is over the entry peer's limit of {entry_limit} tokens; "
            f"{demand.remedy}, or raise its --max-length"
        )


def length_ceiling(demand: Demand, holders: Sequence[Holder], blocks: int, limit: int) -> int:
    """The length that the session may reach. `holders` cover every block."""
    needed = demand.max_length or demand.least
    limit = min(limit, demand.prompt_tokens + (demand.token_ceiling or limit))
    room = longest_session(holders, blocks, limit if demand.open_ended else needed)
    if room >= needed:
        return room
    if any(holder.span.max_length == room for holder in holders):
        cause, option = f"a peer's limit of {room} tokens", "--max-length"
    else:
        cause, option = f"the {room} tokens that the roomiest route's cache can hold", "--attn-cache-size"
    raise TooLong(f"{demand} is over {cause}; {demand.remedy}, or raise {option} on the peers")


def first_reservation(demand: Demand, ceiling: int) -> int:
    if demand.open_ended:
        return min(ceiling, demand.prompt_tokens + limits.FIRST_RESERVATION_TOKENS)
    return ceiling


class Ticket(NamedTuple):
    """Sorts in the order of admission."""

    new: bool  # False for a session that has run before, which goes first
    arrival: int


class AdmissionQueue:
    """Sessions that wait for room. Only the first may try, so small ones cannot starve a large one."""

    def __init__(self) -> None:
        self._tickets: list[Ticket] = []

    def __len__(self) -> int:
        return len(self._tickets)

    @property
    def first(self) -> Ticket | None:
        return self._tickets[0] if self._tickets else None

    def may_try(self, ticket: Ticket) -> bool:
        return not self._tickets or ticket <= self._tickets[0]

    def join(self, ticket: Ticket) -> None:
        if ticket in self._tickets:
            return
        if ticket.new and len(self._tickets) >= limits.QUEUED_SESSIONS:
            raise Busy(f"{len(self._tickets)} requests already wait for cache at this entry; try again later")
        bisect.insort(self._tickets, ticket)

    def leave(self, ticket: Ticket) -> None:
        if ticket in self._tickets:
            self._tickets.remove(ticket)
