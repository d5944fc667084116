"""A span's cache accounting: free plus reserved plus cached equals the budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from peerd.protocol import limits
from peerd.protocol.engine import Cache
from peerd.protocol.model import Blocks, CacheShape


class CacheKey(NamedTuple):
    """All that shapes a leg's numbers, besides its tokens."""

    blocks: Blocks
    upstream: str
    scope: str | None = None  # of private caches
    adapter: str | None = None  # its digest


@dataclass(eq=False)
class Slot:
    """One cache, and the tokens that it holds once the edits handed out so far are done."""

    key: CacheKey
    cache: Cache
    ids: list[int] = field(default_factory=list)
    unused: float = 0  # seconds since a leg had a use for it; without end if a spare made it

    @property
    def expendable(self) -> bool:
        return self.unused >= limits.STALE_PREFIX_SECONDS


class CacheEdit(NamedTuple):
    """Engine work owed before `slot` is next used: copy `length` positions from `source`, or cut to them."""

    slot: Slot
    length: int
    source: Slot | None = None


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Compares slices, doubling then halving, because a Python loop over a long prompt takes milliseconds."""
    limit, matched, stride = min(len(first), len(second)), 0, 1
    while stride:
        end = matched + stride
        if end <= limit and first[matched:end] == second[matched:end]:
            matched, stride = end, stride * 2
        else:
            stride //= 2
    return matched


class Ledger:
    def __init__(
        self,
        budget: int,
        shape: CacheShape,
        new_cache: Callable[[Blocks, str | None], Cache],
        *,
        rewinds: bool,
    ) -> None:
        self.budget = budget
        self._shape = shape
        self._new_cache = new_cache
        self._rewinds = rewinds
        self._reserved: dict[Slot, int] = {}
        self._cached: dict[Slot, int] = {}  # least recently used first
        self._followed: dict[Slot, Callable[[], None]] = {}  # the cached ones that spares are extending

    @property
    def reserved_bytes(self) -> int:
        return sum(self._reserved.values())

    @property
    def cached_bytes(self) -> int:
        return sum(self._cached.values())

    @property
    def free_bytes(self) -> int:
        return self.budget - self.reserved_bytes - self.cached_bytes

    def trimming(self, slot: Slot) -> CacheEdit | None:
        """What a released slot owes: a cached prefix is accounted at its length, not at its reservation."""
        return CacheEdit(slot, len(slot.ids)) if slot in self._cached else None

    def reserve(
        self, key: CacheKey, tokens: list[int], room: int, previous: Slot | None = None
    ) -> tuple[Slot, CacheEdit | None] | None:
        """A slot for `room` tokens that holds the longest known prefix of `tokens`, or None if busy.

        `previous` is the same session's earlier reservation, which is given up either way.
        """
        if previous is not None:
            self.release(previous)
        size = self._shape.size(key.blocks.count, room)
        spare = self.budget - self.reserved_bytes - size
        if spare < 0:
            return None
        source, length = self._best_prefix(key, tokens, previous)
        edit = None
        if source in self._cached and (
            length == len(source.ids)
            or source is previous
            or self._cached[source] > spare
            or (source.expendable and size > self.free_bytes)
        ):
            slot = source
            if length < len(slot.ids) or slot in self._followed:
                edit = CacheEdit(slot, length)
            self._drop(slot)
        else:
            slot = Slot(key, self._new_cache(key.blocks, key.adapter))
            if source is not None:
                edit = CacheEdit(slot, length, source)
                self._touch(source)
        slot.ids, slot.unused = tokens[:length], 0
        self._reserved[slot] = size
        self._evict(spare)
        return slot, edit

    def follow(
        self, key: CacheKey, tokens: list[int], room: int, lost: Callable[[], None], *, evicts: bool = False
    ) -> tuple[Slot, CacheEdit | None] | None:
        """Like `reserve`, for a spare. Its slot counts as cached, and `lost` is called if that is taken.

        It gets only what is free or expendable, unless it `evicts` as the leg that it is to become would.
        """
        size = self._shape.size(key.blocks.count, room)
        source, length = self._best_prefix(key, tokens, None)
        idle = [slot for slot in self._cached if slot not in self._followed]
        victims = [slot for slot in idle if evicts or slot.expendable]
        others = sorted((slot for slot in victims if slot is not source), key=self._worth)
        available = self.free_bytes + sum(self._cached[slot] for slot in others)
        edit = None
        # A cache that cannot rewind loses its prefix by being extended.
        extends = source and length == len(source.ids) and (self._rewinds or source in victims)
        if source and source in idle and (extends or (source in victims and size > available)):
            slot, available = source, available + self._cached[source]
            if length < len(slot.ids):
                edit = CacheEdit(slot, length)
        else:
            slot = Slot(key, self._new_cache(key.blocks, key.adapter), unused=math.inf)
            if source is not None:
                edit = CacheEdit(slot, length, source)
        if size > available or len(self._cached.keys() - {slot, *others}) >= limits.CACHED_PREFIXES:
            return None
        slot.ids = tokens[:length]
        self._cached[slot], self._followed[slot] = size, lost
        while self.free_bytes < 0 or len(self._cached) > limits.CACHED_PREFIXES:
            self._drop(others.pop(0))
        return slot, edit

    def unfollow(self, slot: Slot) -> None:
        del self._followed[slot], self._cached[slot]
        self._keep(slot)

    def age(self, seconds: float) -> None:
        """Or a span that once ran requests would never have idle cache again."""
        for slot in self._cached:
            slot.unused += seconds

    def reserve_bytes(self, key: CacheKey, size: int) -> Slot | None:
        """Working memory, which holds no cache."""
        if size > self.budget - self.reserved_bytes:
            return None
        self._reserved[slot := Slot(key, None)] = size
        self._evict(self.budget - self.reserved_bytes)
        return slot

    def enlarge(self, slot: Slot, wanted: int) -> int:
        """Towards `wanted` bytes, by at most half of what is unreserved. Returns the slot's size."""
        size = self._reserved[slot]
        self._reserved[slot] = max(size, min(wanted, size + (self.budget - self.reserved_bytes) // 2))
        self._evict(self.budget - self.reserved_bytes)
        return self._reserved[slot]

    def shrink(self, slot: Slot) -> None:
        """Its working memory is free, though its leg is not closed yet."""
        if slot in self._reserved:
            self._reserved[slot] = 0

    def forget_private(self, key: CacheKey) -> None:
        """Private caches last only while a reservation of their scope might copy from them."""
        if key.scope is not None and all(slot.key != key for slot in self._reserved):
            self._cached = {slot: size for slot, size in self._cached.items() if slot.key != key}

    def release(self, slot: Slot) -> None:
        """What the slot holds stays as a cached prefix until the room is needed."""
        del self._reserved[slot]
        self._keep(slot)

    def _keep(self, slot: Slot) -> None:
        if not slot.ids:
            return
        for other in [
            other for other in self._cached if other.key == slot.key and other not in self._followed
        ]:
            shared = self._usable(other, slot.ids)
            if shared == len(other.ids) and (self._rewinds or shared == len(slot.ids)):
                slot.unused = min(slot.unused, other.unused)
                del self._cached[other]
            elif shared == len(slot.ids):
                self._touch(other, slot.unused)
                return
        self._cached[slot] = self._shape.size(slot.key.blocks.count, len(slot.ids))
        self._evict(self.budget)

    def spoil(self, slot: Slot) -> None:
        """The engine failed on this cache, so nothing in it may be reused."""
        slot.ids = []
        self._drop(slot)

    def spoil_all(self) -> None:
        for slot in [*self._reserved, *self._cached]:
            self.spoil(slot)

    def _best_prefix(
        self, key: CacheKey, tokens: list[int], previous: Slot | None
    ) -> tuple[Slot | None, int]:
        # A running cache moves on before a copy is made, which only one that rewinds can undo.
        # Of equal matches the latest wins: it may have gained a snapshot where the others part from it.
        slots = [*reversed(self._cached), *(self._reserved if self._rewinds else ())]
        matches = [(slot, self._usable(slot, tokens)) for slot in slots if slot.key == key]
        slot, length = max(
            matches,
            key=lambda match: (match[1], match[0] is previous, match[1] == len(match[0].ids)),
            default=(None, 0),
        )
        return (slot, length) if length else (None, 0)

    def _usable(self, slot: Slot, tokens: list[int]) -> int:
        length = common_prefix(slot.ids, tokens)
        return length if self._rewinds or length == len(slot.ids) else 0

    def _touch(self, slot: Slot, unused: float = 0) -> None:
        if slot in self._cached and slot not in self._followed:
            self._cached[slot], slot.unused = self._cached.pop(slot), min(slot.unused, unused)

    def _worth(self, slot: Slot) -> tuple[bool, bool]:
        return not slot.expendable, slot in self._followed

    def _drop(self, slot: Slot) -> None:
        self._cached.pop(slot, None)
        if lost := self._followed.pop(slot, None):
            lost()

    def _evict(self, allowed: int) -> None:
        held = self.cached_bytes
        while held > allowed or len(self._cached) > limits.CACHED_PREFIXES:
            slot = min(self._cached, key=self._worth)
            held -= self._cached[slot]
            self._drop(slot)
