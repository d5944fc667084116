"""A small model on the entry, whose tokens serve as guesses at the swarm's."""

from collections.abc import Sequence
from functools import partial

import trio

from peerd.actors.span.turn import describe_failure, run_turn
from peerd.actors.world import Compilers, Offload
from peerd.protocol.engine import Compiled, Engine, EngineLost, Work
from peerd.protocol.model import Sampling
from peerd.protocol.span.joined_tokens import JoinedTokens
from peerd.protocol.span.ledger import CacheEdit, CacheKey, Ledger, Slot, common_prefix

_READ_TOKENS = 32


class DraftFailed(Exception):
    pass


class Draft:
    """What the entry's sessions share."""

    def __init__(self, engine: Engine, compute: Offload, compilers: Compilers, *, cache_bytes: int) -> None:
        self.engine = engine
        self.compute = compute
        self.compilers = compilers
        self.ledger = Ledger(cache_bytes, engine.info.cache, engine.new_cache, rewinds=True)
        self.turn = trio.Lock()


class Drafter:
    """One session's use of the draft. It reserves at its first run, since many sessions never make one."""

    def __init__(self, draft: Draft, room: int, sampling: Sampling) -> None:
        self._draft = draft
        self._room = room
        self._sampling = sampling
        self._compiled: Compiled = None
        self._slot: Slot | None = None
        self._agreed = 0  # how many of the slot's ids are known to be the session's, whose list only grows

    def lags(self, tokens: list[int]) -> bool:
        """A first run also compiles the grammar, which would pass for the cost of a guess."""
        return self._slot is None or len(tokens) - len(self._slot.ids) > _READ_TOKENS

    async def run(self, tokens: list[int], count: int, sent: Sequence[int] = ()) -> list[int]:
        """Draws `count` tokens after the guesses `sent`, with the session's seed. For 0, reads a little."""
        draft, edit = self._draft, None
        await self._compile()
        async with draft.turn:
            if self._slot is None:
                reservation = draft.ledger.reserve(CacheKey(draft.engine.info.blocks, ""), tokens, self._room)
                if reservation is None:
                    raise DraftFailed("its cache is full")
                self._slot, edit = reservation
            slot, agreed = self._slot, min(self._agreed, len(self._slot.ids))
            ids, slot.ids = slot.ids, []  # until the engine has returned, nothing is known to be there
            text = JoinedTokens(tokens, len(tokens), list(sent))
            position = agreed + common_prefix(ids[agreed:], text[agreed : len(ids)])
            ids[position:] = text[position : None if count else position + _READ_TOKENS]
            self._agreed = min(len(ids), len(tokens))
            edits = [edit] if edit else []
            try:
                guesses = await draft.compute(partial(self._go_on, slot, edits, ids, position, count))
            except EngineLost as error:
                draft.ledger.spoil_all()
                raise DraftFailed(str(error)) from None
            slot.ids = ids
        return guesses

    def close(self) -> None:
        if self._slot is not None:
            self._draft.ledger.release(self._slot)

    async def _compile(self) -> None:
        if (grammar := self._sampling.grammar) is not None and self._compiled is None:
            prepare = partial(self._draft.engine.prepare, grammar, trio.from_thread.check_cancelled)
            try:
                self._compiled = await self._draft.compilers(len(grammar))(prepare)
            except Exception as error:
                raise DraftFailed(describe_failure(error)) from None

    def _go_on(
        self, slot: Slot, edits: list[CacheEdit], ids: list[int], position: int, count: int
    ) -> list[int]:
        """Appends to `ids` all guesses but the last, which the cache does not hold.

        A cache that is far from its snapshot catches up only a little, and gives no guesses this time.
        """
        guesses: list[int] = []
        waited = False
        while True:
            work = Work(
                slot.cache,
                ids,
                position,
                samples=min(count, 1),
                sampling=self._sampling,
                compiled=self._compiled,
                may_wait=True,
            )
            outcomes, failures = run_turn(self._draft.engine, edits, {slot: work})
            if failures:
                raise DraftFailed(failures[slot].reason)
            if outcomes[slot].catching_up:
                if waited:
                    del ids[position:]
                    return []
                waited = True
                continue
            guesses += outcomes[slot].sampled
            if len(guesses) >= count:
                return guesses
            position = len(ids)
            ids.append(guesses[-1])
