import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from peerd.protocol import limits
from peerd.protocol.model import Blocks, CacheShape
from peerd.protocol.span.ledger import CacheKey, Ledger, common_prefix
from tests.protocol.seeded import seeded

SHAPE = CacheShape(block_bytes=2, output_bytes=1, page=2)
KEY = CacheKey(Blocks(0, 1), "")
keys = st.sampled_from([KEY, KEY, KEY, CacheKey(Blocks(0, 2), ""), CacheKey(Blocks(0, 1), "int8")])
prompts = st.lists(st.integers(0, 1), max_size=6)
picks = st.integers(0, 9)


def shared_start(first, second):
    return next(first[:length] for length in range(len(first), -1, -1) if first[:length] == second[:length])


def new_ledger(budget, rewinds=True):
    return Ledger(budget, SHAPE, lambda *_: [], rewinds=rewinds)


class Span(RuleBasedStateMachine):
    """A cache is a list of (key, token). Edits wait for the next turn, as they do on a peer."""

    def __init__(self, rewinds):
        super().__init__()
        self.rewinds = rewinds
        self.ledger = new_ledger(80, rewinds)
        self.rooms = {}
        self.edits = []
        self.spares = {}  # their rooms, by slot

    def pick(self, index):
        return list(self.rooms)[index % len(self.rooms)]

    def promised(self):
        return sum(SHAPE.size(slot.key.blocks.count, room) for slot, room in self.rooms.items())

    @rule(key=keys, tokens=prompts, spare=st.integers(1, 4), replaces=st.none() | picks)
    def open(self, key, tokens, spare, replaces):
        previous = self.pick(replaces) if self.rooms and replaces is not None else None
        sources = [*self.ledger._cached, *(slot for slot in self.rooms if self.rewinds or slot is previous)]
        matches = [(shared_start(slot.ids, tokens), slot.ids) for slot in sources if slot.key == key]
        longest = max((match for match, ids in matches if self.rewinds or match == ids), key=len, default=[])
        self.rooms.pop(previous, None)
        room = len(tokens) + spare
        fits = self.promised() + SHAPE.size(key.blocks.count, room) <= self.ledger.budget
        reservation = self.ledger.reserve(key, tokens, room, previous)
        assert (reservation is not None) == fits
        if reservation:
            slot, edit = reservation
            assert (slot.key, slot.ids) == (key, longest)
            assert slot not in self.rooms
            self.rooms[slot] = room
            self.edits += [edit] if edit else []

    @rule(key=keys, tokens=prompts, more=st.integers(1, 4))
    def follow(self, key, tokens, more):
        precious, place = [slot for slot in self.ledger._cached if not slot.expendable], None
        place = self.ledger.follow(key, tokens, len(tokens) + more, lambda: self.spares.pop(place[0]))
        if place:
            slot, edit = place
            assert slot.ids == tokens[: len(slot.ids)] and slot not in {**self.rooms, **self.spares}
            self.spares[slot] = len(tokens) + more
            self.edits += [edit] if edit else []
        assert all(slot in self.ledger._cached for slot in precious)

    @precondition(lambda self: self.spares)
    @rule()
    def unfollow(self):
        self.ledger.unfollow(self.spares.popitem()[0])

    @precondition(lambda self: self.rooms)
    @rule(index=picks, back=st.integers(0, 2), tokens=prompts)
    def take_turn(self, index, back, tokens):
        for slot, length, source in self.edits:
            assert self.rewinds or length == len((source or slot).cache), "it cannot go back"
            assert source is None or not slot.cache
            slot.cache[:] = (source or slot).cache[:length]
        self.edits.clear()
        for slot in [*self.rooms, *self.ledger._cached]:
            assert slot.cache == [(slot.key, token) for token in slot.ids]
        slot = self.pick(index)
        slot.ids = (slot.ids[: max(0, len(slot.ids) - back * self.rewinds)] + tokens)[: self.rooms[slot]]
        slot.cache[:] = [(slot.key, token) for token in slot.ids]

    @precondition(lambda self: self.rooms)
    @rule(index=picks, failed=st.sampled_from([False, False, False, True]))
    def close(self, index, failed):
        slot = self.pick(index)
        if failed and not self.edits:
            slot.cache[:] = ["garbage"]
            self.ledger.spoil(slot)
        del self.rooms[slot]
        self.ledger.release(slot)

    @invariant()
    def the_books_balance(self):
        ledger = self.ledger
        rooms = {slot: len(slot.ids) for slot in ledger._cached} | self.spares
        cached = sum(SHAPE.size(slot.key.blocks.count, room) for slot, room in rooms.items())
        assert (ledger.reserved_bytes, ledger.cached_bytes) == (self.promised(), cached)
        assert 0 <= ledger.free_bytes == ledger.budget - self.promised() - cached


@pytest.mark.parametrize("rewinds", [True, False])
def test_caches_hold_what_the_ledger_says_within_the_budget(rewinds):
    run_state_machine_as_test(lambda: Span(rewinds), settings=settings(seeded(50), stateful_step_count=30))


def test_a_spare_gets_the_room_of_a_prefix_only_once_that_is_stale_or_it_is_a_successor():
    for seconds, evicts, placed in [
        (1, False, False),
        (1, True, True),
        (limits.STALE_PREFIX_SECONDS, False, True),
    ]:
        ledger = new_ledger(SHAPE.size(1, 8))
        serve(ledger, [0] * 6)
        ledger.age(seconds)
        assert bool(ledger.follow(KEY, [1], 4, lambda: None, evicts=evicts)) == placed


def serve(ledger, tokens):
    """Returns how many of the tokens were cached."""
    slot, _ = ledger.reserve(KEY, tokens, len(tokens))
    known, slot.ids = len(slot.ids), tokens
    ledger.release(slot)
    return known


def test_the_least_recently_used_prefix_makes_room():
    ledger = new_ledger(2 * SHAPE.size(1, 2))
    assert [serve(ledger, [first, 0]) for first in (1, 2, 1, 3, 1, 2)] == [0, 0, 2, 0, 2, 0]


def test_a_partial_match_leaves_the_original_cached():
    ledger = new_ledger(1000)
    assert [serve(ledger, tokens) for tokens in ([1, 2, 3], [1, 2, 4], [1, 2, 3])] == [0, 2, 3]


def test_the_number_of_prefixes_is_bounded():
    ledger = new_ledger(10**9)
    for token in range(limits.CACHED_PREFIXES + 5):
        serve(ledger, [token])
    assert ledger.cached_bytes == limits.CACHED_PREFIXES * SHAPE.size(1, 1)


@seeded()
@given(st.integers(0, 300), prompts, prompts)
def test_common_prefix_agrees_with_a_plain_comparison(shared, first, second):
    pair = [[7] * shared + first, [7] * shared + second]
    assert common_prefix(*pair) == len(shared_start(*pair))
