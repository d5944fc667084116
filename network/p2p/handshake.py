"""From a TCP connection to an authenticated one: the swarm's key, then Noise, then agreeing on yamux.

Left alone, the library accepts plaintext, takes 40 s to fail on a wrong key and 120 s on a frozen peer,
and has a listener greet first, so that its own greeting sent back passes for a member's.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import trio
from libp2p.crypto import x25519
from libp2p.custom_types import TProtocol
from libp2p.peer.id import ID
from libp2p.protocol_muxer.multiselect import MULTISELECT_PROTOCOL_ID, Multiselect
from libp2p.protocol_muxer.multiselect_client import MultiselectClient
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.security.noise.patterns import PatternXX
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.security.pnet.psk_conn import PskConn
from libp2p.stream_muxer.yamux.yamux import PROTOCOL_ID as YAMUX
from libp2p.utils.varint import encode_delim

from peerd.network.p2p.keys import Identity
from peerd.network.p2p.tcp import Wire

# A whole handshake is seven round trips. This ends one that is kept alive a byte at a time.
HANDSHAKE_SECONDS = 20
# The library buffers a message of whatever length is announced. Noise's longest has this many bytes.
_MESSAGE_BYTES = 65535
_GREETING = encode_delim(MULTISELECT_PROTOCOL_ID.encode())
_NONCE_BYTES = 8


class WrongKey(Exception):
    """The remote's first bytes make no sense under the swarm's key."""


class ByteLayer(Protocol):
    async def read(self, n: int | None = None) -> bytes: ...

    async def write(self, data: bytes) -> None: ...


class Buffered:
    """Serves the library's many small reads from a few large ones, so each layer deciphers in bulk."""

    def __init__(self, below: ByteLayer, greeting: bytes = b"") -> None:
        self._below = below
        self._buffer = bytearray()
        self._awaited = greeting
        self.write = below.write

    @property
    def greeted(self) -> bool:
        return not self._awaited

    async def await_greeting(self) -> None:
        while self._awaited:
            await self._fill()

    async def _fill(self) -> None:
        data = await self._below.read()
        if self._awaited:
            # Under another key, the library would take the noise for a length and wait for that much.
            if not self._awaited.startswith(data[: len(self._awaited)]):
                raise WrongKey
            self._awaited = self._awaited[len(data) :]
        self._buffer += data

    async def read(self, n: int) -> bytes:
        if n > _MESSAGE_BYTES:
            raise ValueError(f"a message of {n} bytes is too long")
        while len(self._buffer) < n:
            await self._fill()
        data = bytes(self._buffer[:n])
        del self._buffer[:n]
        return data

    async def close(self) -> None:
        """Called by yamux when reading ends. The socket is left to its owner."""


@dataclass(frozen=True)
class Secured:
    wire: Wire
    channel: Buffered
    remote: ID
    dialled: bool
    round_trip_seconds: float


class Credentials:
    def __init__(self, identity: Identity, swarm_key: bytes) -> None:
        if len(swarm_key) != 32:
            raise ValueError(f"a swarm's key has 32 bytes, not {len(swarm_key)}")
        self._swarm_key = swarm_key.hex()
        self._noise = PatternXX(
            identity.id, identity.keys.private_key, x25519.create_new_key_pair().private_key
        )

    def protect(self, wire: Wire) -> Buffered:
        return Buffered(PskConn(cast(Any, wire), self._swarm_key), _GREETING)

    async def secure(self, wire: Wire, protected: Buffered, *, expected: ID | None) -> Secured:
        """The side that dialled says whom it expects."""
        dialled = expected is not None
        if not dialled:
            await _demand_key(wire, protected)
        agree = propose if dialled else choose
        await agree(protected, [NOISE])
        if dialled:
            session = await self._noise.handshake_outbound(cast(Any, protected), expected)
        else:
            session = await self._noise.handshake_inbound(cast(Any, protected))
        channel = Buffered(session)
        started = trio.current_time()
        await agree(channel, [YAMUX])
        return Secured(wire, channel, session.get_remote_peer(), dialled, trio.current_time() - started)


async def _demand_key(wire: Wire, protected: Buffered) -> None:
    """A listener that greeted first would hand strangers the very bytes that pass for a member's."""
    try:
        await protected.await_greeting()
    except WrongKey:
        # To a peer of another swarm this looks like a greeting under another key, so it can name the fault.
        await wire.write(os.urandom(_NONCE_BYTES + len(_GREETING)))
        raise


async def propose(channel: object, protocols: Sequence[str]) -> str:
    communicator = MultiselectCommunicator(cast(Any, channel))
    return await MultiselectClient().select_one_of([TProtocol(name) for name in protocols], communicator)


async def choose(channel: object, protocols: Sequence[str]) -> str:
    offer = Multiselect({TProtocol(name): None for name in protocols})
    chosen, _ = await offer.negotiate(MultiselectCommunicator(cast(Any, channel)))
    return str(chosen)
