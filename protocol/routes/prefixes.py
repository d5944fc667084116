"""An entry's memory of which legs ran which tokens. It is a hint: they may have evicted them since."""

from collections.abc import Iterator, Sequence

from peerd.protocol import limits
from peerd.protocol.model import AdapterId
from peerd.protocol.routes.routing import Hop

_SHORTEST = 16
_ROUTES_PER_PREFIX = 4  # a popular system prompt is soon cached in several places


class Prefixes:
    def __init__(self) -> None:
        self._routes: dict[int, list[Sequence[Hop]]] = {}  # by the prefix's hash, oldest first

    def remember(self, tokens: Sequence[int], route: Sequence[Hop], adapter: AdapterId | None = None) -> None:
        for _, digest in _marks(tokens, adapter):
            others = [other for other in self._routes.pop(digest, ()) if other != route]
            self._routes[digest] = [*others, route][-_ROUTES_PER_PREFIX:]
        while len(self._routes) > limits.REMEMBERED_PREFIXES:
            del self._routes[next(iter(self._routes))]

    def cached(self, tokens: Sequence[int], adapter: AdapterId | None = None) -> dict[Hop, int]:
        """About how many of `tokens` each leg should hold."""
        return {
            hop: length
            for length, digest in _marks(tokens, adapter)
            for route in self._routes.get(digest, ())
            for hop in route
        }


def longest_match(length: int) -> int:
    """The most that a leg may hold for which `cached` gives `length`, which is also the next mark."""
    return length + length // 4


def _marks(tokens: Sequence[int], adapter: AdapterId | None) -> Iterator[tuple[int, int]]:
    """Lengths and hashes of prefixes, each a quarter longer than the last, so that a long text has few."""
    start, end, digest = 0, _SHORTEST, hash(adapter.digest) if adapter else 0
    while end <= len(tokens):
        digest = hash((digest, *tokens[start:end]))
        yield end, digest
        start, end = end, longest_match(end)
