"""The swarm's key as one process holds it now. All that needs the key shares one `Keyring`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from peerd.protocol.membership.keys import KeyHistory, Keys


class Keyring:
    def __init__(self, key: bytes, history: KeyHistory | None = None) -> None:
        if len(key) != 32:
            raise ValueError(f"a swarm's key has 32 bytes, not {len(key)}")
        self.keys = Keys(key, history)
        self.objection: str | None = None  # a member's to this process, under the present key
        self._watchers: list[Callable[[], None]] = []
        self._waiters = trio.lowlevel.ParkingLot()

    @property
    def key(self) -> bytes:
        return self.keys.key

    async def changed(self, known: bytes) -> bytes:
        """Returns the key once it is another than `known`."""
        await trio.lowlevel.checkpoint()
        while self.key == known:
            await self._waiters.park()
        return self.key

    @contextmanager
    def watched(self, watcher: Callable[[], None]) -> Iterator[None]:
        """For what must follow a change before any other task runs."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def replace(self, keys: Keys) -> None:
        self.keys, self.objection = keys, None
        for watcher in self._watchers:
            watcher()
        self._waiters.unpark_all()
