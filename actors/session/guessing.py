"""Chooses the guesses that ride with each of a session's steps."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

import trio
from structlog.typing import FilteringBoundLogger

from peerd.actors.session.draft import Draft, Drafter, DraftFailed
from peerd.protocol.model import Sampling
from peerd.protocol.text.speculation import DraftRecord, TextGuesser, TripCost


class Guesser:
    """Follows `tokens`, the session's own list, on one route."""

    def __init__(self, tokens: list[int], drafter: Drafter | None, log: FilteringBoundLogger) -> None:
        self._tokens = tokens
        self._drafter = drafter
        self._log = log
        self._text = TextGuesser(tokens)
        self._followed = len(tokens)
        self._cost = TripCost()
        self._record = DraftRecord()
        self._drafted = False
        self._draft_lags = False

    async def propose(self, most: int, sharers: int) -> list[int]:
        for token in self._tokens[self._followed :]:
            self._text.add(token)
        self._followed = len(self._tokens)
        guesses, chances = self._text.guess(most)
        gain, count = self._cost.best(chances, sharers)
        self._drafted = self._draft_lags = False
        if self._drafter is not None:
            record = self._record
            draft_gain, draft_count = self._cost.best([record.odds.chance] * most, sharers, record.seconds)
            if draft_gain <= gain:
                record.rest()
            elif self._drafter.lags(self._tokens):
                self._draft_lags = True
            else:
                self._drafted, started = True, trio.current_time()
                guesses, count = await self._run_draft(draft_count), draft_count
                record.time((trio.current_time() - started) / count)
        return guesses[:count]

    async def catch_up(self) -> None:
        """Lets a draft that has fallen behind read a little, while the ring is busy anyway."""
        if self._draft_lags:
            await self._run_draft(0)

    def learn(self, sent: int, accepted: int, seconds: float) -> None:
        if not self._draft_lags:
            self._cost.record(sent, seconds)
        if self._drafted:
            self._record.score(sent, accepted)

    async def _run_draft(self, count: int) -> list[int]:
        assert self._drafter is not None
        try:
            return await self._drafter.run(self._tokens, count)
        except DraftFailed as failure:
            self._log.info("this session does without the draft model", reason=str(failure))
            self._drafter = None
            return []


@contextmanager
def guessing(
    tokens: list[int], room: int, sampling: Sampling, draft: Draft | None, log: FilteringBoundLogger
) -> Iterator[Guesser]:
    with closing(Drafter(draft, room, sampling)) if draft else nullcontext() as drafter:
        yield Guesser(tokens, drafter, log)
