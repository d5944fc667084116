"""Chooses the guesses that ride with a session's steps, and those that run ahead of them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext

import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.session.draft import Drafter, DraftFailed
from peerd.actors.session.entry import Entry
from peerd.actors.session.flights import Flights, Landing
from peerd.actors.session.route import CurrentRoute
from peerd.protocol import limits
from peerd.protocol.model import Sampling
from peerd.protocol.routes.routing import Hop, machines_of
from peerd.protocol.text.ring import Plan, Ring
from peerd.protocol.text.speculation import DraftRecord, TextGuesser

_GLANCE_SECONDS = 5e-4  # enough to send a step, and to take an answer that has come
_TIMED_EVERY = 8  # tokens, while there is nothing to guess
_REPLAYED_TOKENS = 64  # half of the way between a recurrent state's snapshots


def ring_of(hops: Sequence[Hop], entry: str) -> Ring:
    firsts = [next(at for at, other in enumerate(hops) if machines_of([hop, other]) == 1) for hop in hops]
    device_of = [sorted(set(firsts)).index(first) for first in firsts]
    local = (at for at, (holder, _) in enumerate(hops) if (holder.peer, holder.span.device) == (entry, "cpu"))
    recurrent = any(hop.holder.span.cache.state_bytes for hop in hops)
    return Ring(device_of, next((device_of[at] for at in local), None), _REPLAYED_TOKENS * recurrent)


class Guesser:
    """Follows `tokens`, the session's own list, on one route."""

    def __init__(
        self,
        tokens: list[int],
        route: CurrentRoute,
        ring: Ring,
        drafter: Drafter | None,
        log: FilteringBoundLogger,
    ) -> None:
        self.sent = 0  # guesses
        self._tokens = tokens
        self._route = route
        self._ring = ring
        self._drafter = drafter
        self._log = log
        self._text = TextGuesser(tokens)
        self._followed = len(tokens)
        self._record = DraftRecord()
        self._sharers = 1  # by the legs' own count, which has the sessions of other entries too
        self._drafted: list[bool] = []  # for each guess in the ring
        self._drafts = self._draft_lags = False
        self._draft_ended = -math.inf
        self._first_device_free = 0.0

    async def take_turn(self, flights: Flights, limit: int) -> Landing:
        """Sends what is worth sending of an answer that ends at `limit`, until a step comes back."""
        most = limit - len(self._tokens) - 1
        for token in self._tokens[self._followed :]:
            self._text.add(token)
        self._followed = len(self._tokens)
        if not (flights or self._drafter or self._text.matches) and self._followed % _TIMED_EVERY:
            flights.send([])
            return await flights.land()
        plan = self._plan(most)
        if not flights:
            self._send(flights, await self._propose(min(plan.length - 1, most), []))
        if self._draft_lags:  # the ring is busy anyway
            await self._run_draft(0, [])
        while len(flights) < plan.depth and (count := min(plan.length, most - len(flights.guesses))) > 0:
            if self._drafts:
                with trio.move_on_at(self._time_to_draft()):
                    return self._learn(await flights.land())
            if not (guesses := await self._propose(count, flights.guesses)):
                break
            self._send(flights, guesses)
        return self._learn(await flights.land())

    def _plan(self, most: int) -> Plan:
        most, sharers = min(most, 1 + limits.GUESSES), max(self._sharers, self._route.sharers)
        plan = self._ring.best(self._text.chances(most), sharers)
        self._drafts = self._draft_lags = False
        if self._drafter is not None:
            record = self._record
            drafted = self._ring.best([record.odds.chance] * most, sharers, record.seconds)
            if drafted.gain <= plan.gain:
                record.rest()
            elif self._drafter.lags(self._tokens):
                self._draft_lags = True
            else:
                self._drafts, plan = True, drafted
        return plan

    async def _propose(self, count: int, sent: list[int]) -> list[int]:
        """Guesses to follow those that were `sent`."""
        if not count:
            return []
        if self._drafts:
            started = trio.current_time()
            guesses = await self._run_draft(count, sent)
            contended = self._ring.draft_device is not None and self._drafted  # by a step in the ring
            if not (contended and self._record.seconds):
                self._record.time((trio.current_time() - started) / count)
        else:
            guesses = self._text.guess(len(sent) + count)
            guesses = guesses[len(sent) :] if guesses[: len(sent)] == sent else []
        return list(itertools.takewhile(self._route.vocabulary.__contains__, guesses))

    def _send(self, flights: Flights, guesses: list[int]) -> None:
        flight = flights.send(guesses, timed=True)
        self.sent += len(guesses)
        self._drafted += [self._drafts] * len(guesses)
        if self._ring.draft_device == 0 and self._ring.devices:
            begins = max(self._first_device_free if flight.ahead else 0, flight.sent)
            self._first_device_free = begins + self._ring.devices[0].of(flight.length)

    def _time_to_draft(self) -> float:
        """A draft that shares the first leg's processor would slow a step that is likelier to be of use."""
        return max(self._first_device_free, trio.current_time() + _GLANCE_SECONDS)

    def _learn(self, landing: Landing) -> Landing:
        (length, _, sent, _), done, accepted = landing
        for index, drafted in enumerate(self._drafted[: min(length, accepted + 1)]):
            if drafted:
                self._record.odds.score(index < accepted)
        del self._drafted[: accepted if accepted == length else None]
        stays = done.stays if len(done.stays) == len(self._ring.device_of) else ()
        self._sharers = max((stay.sharers for stay in stays), default=1)
        if not self._draft_lags:
            if stays:
                self._ring.record_work(length, [stay.working for stay in stays])
            if (now := trio.current_time()) > self._draft_ended + _GLANCE_SECONDS:  # or it lay unread
                self._ring.links.record(length, max(0, now - sent - sum(stay.seconds for stay in stays)))
        return landing

    async def _run_draft(self, count: int, sent: list[int]) -> list[int]:
        assert self._drafter is not None
        try:
            return await self._drafter.run(self._tokens, count, sent)
        except DraftFailed as failure:
            self._log.info("this session does without the draft model", reason=str(failure))
            self._drafter, self._drafts = None, False
            return []
        finally:
            self._draft_ended = trio.current_time()


@contextmanager
def guessing(
    tokens: list[int],
    room: int,
    sampling: Sampling,
    entry: Entry,
    route: CurrentRoute,
    log: FilteringBoundLogger,
) -> Iterator[Guesser]:
    draft, ring = entry.settings.draft, ring_of(route.hops, entry.world.network.peer)
    with closing(Drafter(draft, room, sampling)) if draft else nullcontext() as drafter:
        yield Guesser(tokens, route, ring, drafter, log)
