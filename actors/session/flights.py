"""The decoding steps that are in the ring, of which each but the first rests on guesses."""

from collections import deque
from typing import NamedTuple

import trio

from peerd.actors.session.route import CurrentRoute
from peerd.protocol.span.ledger import common_prefix
from peerd.protocol.wire.messages import StepDone


class Flight(NamedTuple):
    length: int
    end: int
    sent: float
    ahead: bool


class Landing(NamedTuple):
    flight: Flight
    done: StepDone
    accepted: int  # guesses, which may include the first token of the next step


class Flights:
    """Holds only live steps. The last leg finds the dead ones by the same rule, and answers none of them."""

    def __init__(self, route: CurrentRoute, tokens: list[int]) -> None:
        self.guesses: list[int] = []  # all that were sent to follow `tokens`
        self._route = route
        self._tokens = tokens
        self._flights: deque[Flight] = deque()

    def __len__(self) -> int:
        return len(self._flights)

    def send(self, guesses: list[int], *, timed: bool = False) -> Flight:
        """An empty ring gets the session's last token too."""
        ahead = bool(self._flights)
        ids = guesses if ahead else [self._tokens[-1], *guesses]
        self.guesses += guesses
        end = len(self._tokens) + len(self.guesses)
        self._route.feed(end - len(ids), ids, len(ids), ahead=ahead, timed=timed)
        self._flights.append(Flight(len(ids), end, trio.current_time(), ahead))
        return self._flights[-1]

    async def land(self) -> Landing:
        """Waits for the oldest, and loses nothing if cancelled. Its tokens must be added before a `send`."""
        flight = self._flights[0]
        done = await self._route.acknowledged(flight.end, flight.length)
        accepted = common_prefix(self.guesses, done.sampled)
        if accepted == flight.length:
            self._flights.popleft()
            del self.guesses[:accepted]
        else:
            self._flights.clear()
            self.guesses.clear()
        return Landing(flight, done, accepted)
