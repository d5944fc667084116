"""What an entry measures of each call, for its metrics."""

import msgspec


class CallReport(msgspec.Struct, frozen=True):
    ending: str  # "done", or an error's code
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reroutes: int
    route_seconds: float | None  # until its first route was open, so mostly its time in the queue
    first_token_seconds: float | None
    seconds_per_token: float | None  # after the first


class Stopwatch:
    def __init__(self, started: float) -> None:
        self._started = started
        self._routes = self.tokens = 0
        self._routed = self._first = self._last = started

    def note_route(self, now: float) -> None:
        self._routed = self._routed if self._routes else now
        self._routes += 1

    def note_token(self, now: float) -> None:
        self._first, self._last = self._first if self.tokens else now, now
        self.tokens += 1

    def report(self, ending: str, prompt_tokens: int, cached_tokens: int) -> CallReport:
        return CallReport(
            ending,
            prompt_tokens,
            cached_tokens,
            self.tokens,
            max(0, self._routes - 1),
            self._routed - self._started if self._routes else None,
            self._first - self._started if self.tokens else None,
            (self._last - self._first) / (self.tokens - 1) if self.tokens > 1 else None,
        )
