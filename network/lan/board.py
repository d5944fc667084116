"""The LAN as a notice board, for trio. It follows the machine's addresses, and a failure only warns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

import trio

from peerd.network.lan.notices import Notice, decode_notice, encode_notice
from peerd.protocol import limits
from peerd.protocol.lifetime import next_beat_at

if TYPE_CHECKING:
    from peerd.network.lan.station import Station

Kind = TypeVar("Kind", bound=Notice)

# An address that is coming or going fails for a moment, which is no news.
_SETTLING_SECONDS = 2 * limits.ADDRESS_POLL_SECONDS


def _open_station(hosts: Sequence[str], hear: Callable[[str, bytes | None], None]) -> "Station":
    from peerd.network.lan.station import Station  # a peer on loopback never needs zeroconf

    return Station(hosts, hear)


async def _until_next_poll(event: trio.Event) -> None:
    with trio.move_on_at(next_beat_at(limits.ADDRESS_POLL_SECONDS)):
        await event.wait()


class Board:
    def __init__(self, hosts: Callable[[], Sequence[str]], warn: Callable[[str], object]) -> None:
        """`hosts` says which of this machine's addresses to use now."""
        self.hosts: list[str] = []
        self.heard: dict[str, Notice] = {}  # by name, oldest first, this machine's included
        self.problem: str | None = None
        self._choose_hosts = hosts
        self._warn = warn
        self._posted: list[bytes] = []
        self._shown: list[bytes] = []
        self._station: Station | None = None
        self._failed_at: float | None = None
        self._ask_at = 0.0
        self._news = trio.Event()
        self._work = trio.Event()

    @contextmanager
    def posting(self, notice: Notice) -> Iterator[None]:
        self._posted.append(data := encode_notice(notice))
        self._work.set()
        try:
            yield
        finally:
            self._posted.remove(data)
            self._work.set()

    def ask(self) -> None:
        """Asks now for the notices that were missed."""
        self._ask_at = 0.0
        self._work.set()

    def read(self, kind: type[Kind]) -> list[Kind]:
        return [notice for notice in self.heard.values() if isinstance(notice, kind)]

    async def wait(self) -> None:
        """Returns at the next change, or when the machine's addresses are next looked at."""
        await _until_next_poll(self._news)

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        try:
            while True:
                self._work = trio.Event()
                try:
                    await self._update()
                except Exception as error:  # the library raises all kinds, and a peer can do without it
                    await self._close()
                    self._note_failure(str(error) or type(error).__name__)
                await _until_next_poll(self._work)
        finally:
            with trio.CancelScope(shield=True):  # the library bounds each of its waits
                await self._close()

    async def _update(self) -> None:
        if (hosts := sorted(self._choose_hosts())) != self.hosts:
            await self._close()
            self.hosts, self.problem, self._failed_at = hosts, None, None
        if not hosts:
            return
        if self._station is None:
            token = trio.lowlevel.current_trio_token()
            self._station = await trio.to_thread.run_sync(
                _open_station, hosts, lambda name, data: token.run_sync_soon(self._hear, name, data)
            )
            self._ask_at = 0.0
        if trio.current_time() >= self._ask_at:
            self._ask_at = trio.current_time() + limits.LAN_ASK_SECONDS
            await trio.to_thread.run_sync(self._station.ask)
        if self._shown != self._posted:
            self._shown = self._posted.copy()
            await trio.to_thread.run_sync(self._station.show, self._shown)
        self.problem = self._failed_at = None

    def _note_failure(self, problem: str) -> None:
        if self._failed_at is None:
            self._failed_at = trio.current_time()
        elif trio.current_time() - self._failed_at > _SETTLING_SECONDS and problem != self.problem:
            self.problem = problem
            self._warn(problem)

    async def _close(self) -> None:
        if self._station is not None:
            with suppress(Exception):
                await trio.to_thread.run_sync(self._station.close)
            self._station, self._shown = None, []
            self.heard.clear()

    def _hear(self, name: str, data: bytes | None) -> None:
        if data is None:
            self.heard.pop(name, None)
        elif notice := decode_notice(data):
            self.heard[name] = notice
            if len(self.heard) > limits.LAN_NOTICES:
                del self.heard[next(iter(self.heard))]
        self._news.set()
        self._news = trio.Event()
