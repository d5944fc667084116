"""Owns every socket of a transport, and keeps their number within the limits."""

import socket

import trio

from peerd.network.p2p.connection import Connection
from peerd.network.p2p.handshake import Buffered, Credentials, Secured
from peerd.network.p2p.wire import Wire
from peerd.network.transport import PipeBroken
from peerd.protocol import limits


class Pool:
    def __init__(self, nursery: trio.Nursery, credentials: Credentials) -> None:
        self.credentials = credentials
        self._nursery = nursery
        self._wires: dict[Wire, Connection | None] = {}
        self._arriving: dict[Wire, Buffered] = {}  # Inbound handshakes, oldest first.
        self._closed = False

    def add(self, sock: socket.socket) -> Wire:
        """Takes the socket over, and closes it if there is no room."""
        if len(self._wires) >= limits.CONNECTIONS and self._arriving:
            self._evict_a_handshake()
        if self._closed or len(self._wires) >= limits.CONNECTIONS:
            sock.close()
            raise PipeBroken(
                "this peer has stopped"
                if self._closed
                else f"this peer already has {limits.CONNECTIONS} connections"
            )
        wire = Wire(sock, limits.DIAL_SECONDS)
        self._wires[wire] = None
        return wire

    def add_inbound(self, sock: socket.socket) -> tuple[Wire, Buffered]:
        if len(self._arriving) >= limits.HANDSHAKES:
            self._evict_a_handshake()
        wire = self.add(sock)
        protected = self._arriving[wire] = self.credentials.protect(wire)
        return wire, protected

    def _evict_a_handshake(self) -> None:
        """Refusing the newcomer would let idle sockets lock members out, whose first bytes show the key."""
        self.drop(min(self._arriving, key=lambda wire: self._arriving[wire].greeted))

    def start(self, secured: Secured) -> Connection:
        if secured.wire not in self._wires:
            raise EOFError
        connection = self._wires[secured.wire] = Connection(secured)
        self._nursery.start_soon(self._run, connection)
        return connection

    async def _run(self, connection: Connection) -> None:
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

    def close(self) -> None:
        self._closed = True
        for wire, connection in list(self._wires.items()):
            if connection:
                connection.close_in_a_hurry()
            else:
                self.drop(wire)
