"""A small model on the entry, whose tokens serve as guesses at the swarm's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec
import trio

from peerd.actors.turn import run_turn
from peerd.actors.world import Offload
from peerd.protocol.engine import Engine, Work
from peerd.protocol.ledger import CacheKey, Chore, Ledger, Slot, common_prefix
from peerd.protocol.model import Sampling

READ_TOKENS = 32


class DraftFailed(Exception):
    pass


class Draft:
    def __init__(self, engine: Engine, compute: Offload, *, cache_bytes: int) -> None:
        self.ledger = Ledger(cache_bytes, engine.info.cache, engine.new_cache, rewinds=True)
        self._engine = engine
        self._compute = compute
        self._chores: list[Chore] = []
        self._turn = trio.Lock()

    @contextmanager
    def reserve(self, tokens: list[int], room: int) -> Iterator[Slot | None]:
        """None if the draft's cache is full, and then the session does without."""
        reservation = self.ledger.reserve(CacheKey(self._engine.info.blocks, ""), tokens, room)
        if reservation is None:
            yield None
            return
        slot, chore = reservation
        self._chores += [chore] if chore else []
        try:
            yield slot
        finally:
            self.ledger.release(slot)

    async def run(self, slot: Slot, tokens: list[int], count: int, sampling: Sampling) -> list[int]:
        """Reads `tokens` and goes on for `count` more. With the session's own seed, it draws alike."""
        async with self._turn:
            position = common_prefix(slot.ids, tokens)
            del slot.ids[position:]
            with trio.CancelScope(shield=True):  # the chores that it takes are owed to other sessions too
                chores, self._chores = self._chores, []
                work = Work(slot.cache, tokens, position, samples=min(count, 1), sampling=sampling)
                guesses, failures = await self._compute(partial(self._go_on, chores, slot, work, count))
        for spoiled in failures:
            self.ledger.spoil(spoiled)
        if slot in failures:
            raise DraftFailed(failures[slot])
        slot.ids = tokens + guesses[:-1]
        return guesses

    def _go_on(
        self, chores: list[Chore], slot: Slot, work: Work, count: int
    ) -> tuple[list[int], dict[Slot, str]]:
        guesses: list[int] = []
        while True:
            outcomes, failures = run_turn(self._engine, chores, {slot: work})
            if failures:
                return [], failures | {slot: failures.get(slot, "another session's cache failed")}
            guesses += outcomes[slot].sampled
            if len(guesses) >= count:
                return guesses, {}
            chores = []
            work = msgspec.structs.replace(
                work, tokens=[*work.tokens, guesses[-1]], position=len(work.tokens)
            )
