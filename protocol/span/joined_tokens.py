"""A session's tokens as a leg hands them to its engine, at a cost that does not grow with the context."""

import itertools
from collections.abc import Iterator, Sequence
from typing import overload


class JoinedTokens(Sequence[int]):
    """`held[:length] + tail`, without the copy. That part of `held` must not change while this is in use."""

    def __init__(self, held: list[int], length: int, tail: list[int]) -> None:
        self._held = held
        self._length = length
        self._tail = tail

    def __len__(self) -> int:
        return self._length + len(self._tail)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(itertools.islice(self._held, self._length), self._tail)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        at, border = range(len(self))[index], self._length
        if isinstance(at, int):
            return self._held[at] if at < border else self._tail[at - border]
        if at.step != 1:
            return [self[position] for position in at]
        tail = self._tail[max(at.start - border, 0) : max(at.stop - border, 0)]
        return self._held[at.start : min(at.stop, border)] + tail
