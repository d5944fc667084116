"""Who lately dialled without the swarm's key, so that an owner can find a machine with an old invite."""

import trio

from peerd.protocol import limits
from peerd.protocol.doctor.examination import Refusal


class Refusals:
    def __init__(self) -> None:
        self._last_seen: dict[str, float] = {}  # Oldest first.

    def note(self, host: str) -> None:
        self._last_seen.pop(host, None)
        self._last_seen[host] = trio.current_time()
        if len(self._last_seen) > limits.REFUSALS:
            del self._last_seen[next(iter(self._last_seen))]

    def recent(self) -> list[Refusal]:
        oldest = trio.current_time() - limits.REFUSAL_SECONDS
        return [
            Refusal(host, "it does not have this swarm's key")
            for host, seen in reversed(self._last_seen.items())
            if seen > oldest
        ]
