"""A TCP proxy on loopback that delays bytes by half a round trip each way, and may limit their rate."""

import contextlib
import math
import multiprocessing
import queue
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _carry(
    source: socket.socket, sink: socket.socket, round_trip: "Synchronized[float]", rate: float
) -> None:
    """Reading goes on while earlier bytes wait, so delays overlap as they do on a wire."""
    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while (parcel := in_flight.get())[1]:
                if (wait := parcel[0] - time.perf_counter()) > 0:
                    time.sleep(wait)
                sink.sendall(parcel[1])
            sink.shutdown(socket.SHUT_WR)

    deliverer = threading.Thread(target=deliver)
    deliverer.start()
    sent = 0.0  # when the wire is free
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sent = max(sent, time.perf_counter()) + len(data) / rate
            in_flight.put((sent + round_trip.value / 2, data))
    in_flight.put((0, b""))
    deliverer.join()


def _bridge(near: socket.socket, target: int, round_trip: "Synchronized[float]", rate: float) -> None:
    with near, contextlib.suppress(OSError), socket.create_connection((HOST, target)) as far:
        for side in (near, far):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_carry, args=(far, near, round_trip, rate))
        back.start()
        _carry(near, far, round_trip, rate)
        back.join()


def _serve(listener: socket.socket, target: int, round_trip: "Synchronized[float]", rate: float) -> None:
    while True:
        near = listener.accept()[0]
        threading.Thread(target=_bridge, args=(near, target, round_trip, rate), daemon=True).start()


@dataclass(frozen=True)
class Proxy:
    port: int
    round_trip: "Synchronized[float]"  # seconds; it may be changed while connections are open


@contextlib.contextmanager
def delaying_proxy(
    target: int, round_trip: float, rate: float = math.inf, host: str = HOST
) -> Iterator[Proxy]:
    """Runs in a process of its own, so that the benchmark's interpreter cannot add to the delay.

    `rate` is in bytes a second, for each direction of each connection.
    """
    processes = multiprocessing.get_context("spawn")
    shared = processes.Value("d", round_trip)
    with socket.create_server((host, 0)) as listener:
        process = processes.Process(target=_serve, args=(listener, target, shared, rate), daemon=True)
        process.start()
        try:
            yield Proxy(listener.getsockname()[1], shared)
        finally:
            process.kill()
            process.join()
