"""A small model on the entry, whose tokens serve as guesses at the swarm's."""

from functools import partial

import msgspec
import trio

from peerd.actors.span.turn import run_turn
from peerd.actors.world import Offload
from peerd.protocol.engine import Engine, Work
from peerd.protocol.model import Sampling
from peerd.protocol.span.ledger import CacheEdit, CacheKey, Ledger, Slot, common_prefix

_READ_TOKENS = 32


class DraftFailed(Exception):
    pass


class Draft:
    """What the entry's sessions share."""

    def __init__(self, engine: Engine, compute: Offload, *, cache_bytes: int) -> None:
        self.engine = engine
        self.compute = compute
        self.ledger = Ledger(cache_bytes, engine.info.cache, engine.new_cache, rewinds=True)
        self.turn = trio.Lock()


class Drafter:
    """One session's use of the draft. It reserves at its first run, since many sessions never make one."""

    def __init__(self, draft: Draft, room: int, sampling: Sampling) -> None:
        self._draft = draft
        self._room = room
        self._sampling = sampling
        self._slot: Slot | None = None

    def lags(self, tokens: list[int]) -> bool:
        return len(tokens) - len(self._slot.ids if self._slot else ()) > _READ_TOKENS

    async def run(self, tokens: list[int], count: int) -> list[int]:
        """Goes on from `tokens` for `count` more, drawing with the session's seed. For 0, reads a little."""
        draft, edit = self._draft, None
        async with draft.turn:
            if self._slot is None:
                reservation = draft.ledger.reserve(CacheKey(draft.engine.info.blocks, ""), tokens, self._room)
                if reservation is None:
                    raise DraftFailed("its cache is full")
                self._slot, edit = reservation
            slot, position = self._slot, common_prefix(self._slot.ids, tokens)
            read = tokens[: None if count else position + _READ_TOKENS]
            work = Work(slot.cache, read, position, samples=min(count, 1), sampling=self._sampling)
            slot.ids = []  # until the engine has returned, nothing is known to be there
            guesses = await draft.compute(partial(self._go_on, slot, [edit] if edit else [], work, count))
            slot.ids = read + guesses[:-1]
        return guesses

    def close(self) -> None:
        if self._slot is not None:
            self._draft.ledger.release(self._slot)

    def _go_on(self, slot: Slot, edits: list[CacheEdit], work: Work, count: int) -> list[int]:
        guesses: list[int] = []
        while True:
            outcomes, failures = run_turn(self._draft.engine, edits, {slot: work})
            if failures:
                raise DraftFailed(failures[slot].reason)
            guesses += outcomes[slot].sampled
            if len(guesses) >= count:
                return guesses
            edits = []
            work = msgspec.structs.replace(
                work, tokens=[*work.tokens, guesses[-1]], position=len(work.tokens)
            )
