"""A LAN in memory, in place of zeroconf, so that these tests send no multicast."""

import threading
import time
from itertools import count

import trio

from peerd.network.lan.board import Board


class Air:
    def __init__(self):
        self.stations = []
        self.said = []
        self.failure = None
        self.names = map(str, count())
        self.lock = threading.Lock()

    def open_station(self, hosts, hear):
        if self.failure:
            raise self.failure
        self.stations.append(station := _Station(self, hosts, hear))
        return station


class _Station:
    def __init__(self, air, hosts, hear):
        self.air, self.hosts, self.hear, self.posted = air, hosts, hear, {}

    def show(self, notices):
        with self.air.lock:
            news = [(self.posted.pop(data), None) for data in self.posted.keys() - notices]
            for data in set(notices) - self.posted.keys():
                self.posted[data] = next(self.air.names)
                self.air.said.append(data)
                news.append((self.posted[data], data))
            for station in self.air.stations:
                for name, data in news:
                    station.hear(name, data)

    def ask(self):
        with self.air.lock:
            for station in self.air.stations:
                for data, name in station.posted.items():
                    self.hear(name, data)

    def close(self):
        self.show([])
        with self.air.lock:
            self.air.stations.remove(self)


async def start_board(nursery):
    board = Board(lambda: ["192.0.2.1"], print)
    await nursery.start(board.run)
    return board


async def until(condition):
    give_up = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        await trio.to_thread.run_sync(time.sleep, 0.002)
    return value
