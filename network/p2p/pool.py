"""Owns every socket of a transport, and keeps their number within the limits."""

import socket
from collections import Counter
from collections.abc import Container

import trio

from peerd.network.p2p.handshake import Credentials, Secured
from peerd.network.p2p.opening import Arrival
from peerd.network.p2p.pipe import SecuredPipe
from peerd.network.p2p.sealed_pipe import SealedPipe
from peerd.network.p2p.tcp import Wire
from peerd.network.p2p.yamux_pipe import YamuxPipe
from peerd.network.transport import PipeBroken
from peerd.protocol import limits

# Of the connections. Callers cannot take these, so a crowded peer still reaches the next leg.
DIALLING_SHARE = 1 / 8


class Pool:
    def __init__(self, nursery: trio.Nursery, credentials: Credentials, capacity: int) -> None:
        self._capacity = capacity
        self.credentials = credentials
        self._nursery = nursery
        self._wires: dict[Wire, SecuredPipe | None] = {}
        self._arriving: dict[Wire, Arrival] = {}  # Inbound handshakes, oldest first.
        self._closed = False

    def add(self, sock: socket.socket, *, spare: int = 0) -> Wire:
        """Takes the socket over, and closes it unless there is room for it and `spare` more."""
        most = self._capacity - spare
        if len(self._wires) >= most and self._arriving:
            self._evict_a_handshake()
        if self._closed or len(self._wires) >= most:
            sock.close()
            raise PipeBroken(
                "this peer has stopped" if self._closed else f"this peer already has {most} connections"
            )
        wire = Wire(sock, limits.DIAL_SECONDS)
        self._wires[wire] = None
        return wire

    def add_inbound(self, sock: socket.socket, caller: str) -> Arrival:
        if len(self._arriving) >= limits.HANDSHAKES:
            self._evict_a_handshake()
        wire = self.add(sock, spare=int(self._capacity * DIALLING_SHARE))
        arrival = self._arriving[wire] = Arrival(wire, caller)
        return arrival

    def _evict_a_handshake(self) -> None:
        """Among those that have shown the key least well, the oldest of the caller that has most.

        Refusing the newcomer would let idle sockets lock members out.
        """
        least = min(each.proof for each in self._arriving.values())
        doubtful = [each for each in self._arriving.values() if each.proof == least]
        counts = Counter(each.caller for each in doubtful)
        self.drop(max(doubtful, key=lambda each: counts[each.caller]).wire)

    def start(self, secured: Secured) -> SecuredPipe:
        if secured.wire not in self._wires:
            raise EOFError
        connection = SealedPipe(secured, secured.ciphers) if secured.ciphers else YamuxPipe(secured)
        self._wires[secured.wire] = connection
        self._nursery.start_soon(self._run, connection)
        return connection

    async def _run(self, connection: SecuredPipe) -> None:
        try:
            await connection.run()
        finally:
            self.drop(connection.wire)

    def establish(self, wire: Wire) -> None:
        self._arriving.pop(wire, None)
        wire.stop_judging_silence()

    def drop(self, wire: Wire) -> None:
        self._wires.pop(wire, None)
        self._arriving.pop(wire, None)
        wire.abort()

    def close_stranded(self, lost_hosts: Container[str]) -> None:
        """Connections from an address that the machine has lost would only fall silent."""
        for wire, connection in self._wires.items():
            if connection and wire.writable and wire.local_host in lost_hosts:
                connection.close_in_a_hurry()

    def close(self) -> None:
        self._closed = True
        for wire, connection in list(self._wires.items()):
            if connection:
                connection.close_in_a_hurry()
            else:
                self.drop(wire)
