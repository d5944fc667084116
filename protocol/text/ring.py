"""Learns what a route's steps cost, and chooses how long they are and how many are in the ring at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from peerd.protocol import limits

_GUESS_COST_PRIOR = 0.1  # of a step without guesses
_LEAST_GAIN = 1.05
_LEAST_CHANCE = 0.03  # of a guess being of use, below which it is not weighed


class Plan(NamedTuple):
    gain: float = 1  # over sending no guesses
    length: int = 1  # tokens in a step
    depth: int = 1  # steps in the ring


@dataclass
class Cost:
    """Seconds for a step: `plain`, and `per_guess` more for each token after its first."""

    plain: float = math.inf
    per_guess: float = 0.0

    def of(self, length: int) -> float:
        return self.plain + (length - 1) * self.per_guess

    def record(self, length: int, seconds: float) -> None:
        if self.plain == math.inf:
            self.plain, self.per_guess = seconds, seconds * _GUESS_COST_PRIOR
        elif length > 1:
            self.plain = min(self.plain, seconds)
            self.per_guess += 0.2 * ((seconds - self.plain) / (length - 1) - self.per_guess)
        else:
            self.plain += 0.2 * (seconds - self.plain)
            # Drifts back, so that one slow trip does not end the guessing for good.
            self.per_guess += 0.02 * (self.plain * _GUESS_COST_PRIOR - self.per_guess)


@dataclass
class Ring:
    """Devices are numbered in the order in which a step reaches them."""

    device_of: Sequence[int]  # each leg
    draft_device: int | None = None  # if the draft model shares one with a leg
    replayed: int = 0  # tokens that a cache computes again when it goes back by more than a step
    links: Cost = field(default_factory=Cost)  # all of a trip that no leg accounts for
    devices: list[Cost] = field(default_factory=list)  # none if some leg is too old to tell, or to run ahead

    def record_work(self, length: int, seconds_by_leg: Sequence[float]) -> None:
        totals = [0.0] * (1 + max(self.device_of))
        for device, seconds in zip(self.device_of, seconds_by_leg, strict=True):
            totals[device] += seconds
        self.devices = self.devices or [Cost() for _ in totals]
        for cost, seconds in zip(self.devices, totals, strict=True):
            cost.record(length, seconds)

    def best(self, chances: Sequence[float], sharers: int, making: float = 0) -> Plan:
        """`chances` has that of each guess, if those before it are right. Each takes `making` seconds.

        A guess delays all the `sharers` of the route, and the gaps between one's steps belong to the others.
        """
        single = ahead = Plan()
        if not chances or not 0 < (plain := self._trip(1)) < math.inf:
            return single
        tokens, survival = 0.0, 1.0
        for length, chance in enumerate([*chances, 0][: 1 + limits.GUESSES], 1):
            tokens += survival
            survival *= chance
            trip = self._trip(length)
            guessing = trip - plain + (length - 1) * making
            single = max(single, Plan(tokens * plain / (plain + guessing * sharers), length))
            if sharers == 1 and self.devices:
                for depth, seconds in self._running_ahead(length, trip, survival, making):
                    ahead = max(ahead, Plan(tokens * plain / seconds, length, depth))
            if survival < _LEAST_CHANCE:
                break
        single = single if single.gain > _LEAST_GAIN else Plan()
        return ahead if ahead.gain > _LEAST_GAIN * single.gain else single

    def _trip(self, length: int) -> float:
        return self.links.of(length) + sum(cost.of(length) for cost in self.devices)

    def _running_ahead(
        self, length: int, trip: float, survival: float, making: float
    ) -> Iterator[tuple[int, float]]:
        """The depths that just fail to fill the ring and just fill it, with the seconds for a useful step.

        With the chance `survival`, that step follows the one before at the pace of the busiest device.
        Otherwise it waits for any dead step that has begun, and then makes a whole trip.
        """
        drafting = length * making
        work = [
            cost.of(length) + drafting * (at == self.draft_device) for at, cost in enumerate(self.devices)
        ]
        sending = (length - 1) * self.links.per_guess
        if not (beat := max(*work, drafting, sending)):
            return
        misled = self.device_of[:-1]  # the last leg runs no dead step
        dead = max([drafting, *(work[device] for device in misled)])
        replay = self.replayed * sum(self.devices[device].per_guess for device in set(misled))
        filling = min((trip + drafting) / beat, limits.WINDOW_STEPS)
        for depth in range(max(2, math.floor(filling)), math.ceil(filling) + 1):
            while depth > 1 and survival ** (depth - 1) < _LEAST_CHANCE:
                depth -= 1
            if depth > 1:
                overrun = depth * dead - drafting * (self.draft_device == 0) - trip
                restart = min(max(overrun, 0), dead) + replay + (length - 1) * making + trip
                yield depth, survival * max(beat, (trip + drafting) / depth) + (1 - survival) * restart
