"""From a TCP connection to an authenticated one: the swarm's key, then Noise, then records or yamux.

Left alone, the library accepts plaintext, takes 40 s to fail on a wrong key and 120 s on a frozen peer,
and has a listener greet first, so that its own greeting sent back passes for a member's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import trio
from libp2p.abc import ISecureConn
from libp2p.crypto import x25519
from libp2p.custom_types import TProtocol
from libp2p.peer.id import ID
from libp2p.protocol_muxer.multiselect import Multiselect
from libp2p.protocol_muxer.multiselect_client import MultiselectClient
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.security.noise.patterns import PatternXX
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.stream_muxer.yamux.yamux import PROTOCOL_ID as YAMUX
from libp2p.utils.varint import encode_delim, read_delim

from peerd.network.p2p.buffered import Buffered
from peerd.network.p2p.keys import Identity
from peerd.network.p2p.opening import GREETING, Arrival, Door, call
from peerd.network.p2p.records import Ciphers, ciphers_after
from peerd.network.p2p.tcp import Wire
from peerd.protocol.wire.keyring import Keyring

# The side that dials first sends its `Contact`, with a varint length. All later bytes are the pipe's.
PIPE_PROTOCOL = "/peerd/pipe/1.0.0"
# Offered in a multiplexer's place: the pipe alone, in records. Older releases decline it.
SEALED = "/peerd/sealed/1.0.0"
# A whole handshake is up to eight round trips. This ends one that is kept alive a byte at a time.
HANDSHAKE_SECONDS = 20
_PROPOSALS = 3  # other libp2p hosts may try TLS first


@dataclass(frozen=True)
class Secured:
    wire: Wire
    key: bytes = field(repr=False)
    channel: Buffered
    remote: ID
    dialled: bool
    round_trip_seconds: float
    ciphers: Ciphers | None  # if both agreed on records, which leaves `channel` unused


class Credentials:
    def __init__(self, identity: Identity, keyring: Keyring) -> None:
        self.keyring = keyring
        self._door = Door(keyring)
        self._noise = PatternXX(
            identity.id, identity.keys.private_key, x25519.create_new_key_pair().private_key
        )

    async def secure_outbound(self, wire: Wire, key: bytes, expected: ID, protocol: str) -> Secured:
        protected = await call(wire, key)
        await protected.write(encode_delim(NOISE.encode()))
        await protected.read(len(GREETING))
        if await read_delim(cast(Any, protected)) != NOISE.encode():
            raise ValueError("the remote does not speak Noise")
        session = await self._noise.handshake_outbound(cast(Any, protected), expected)
        offers = [SEALED, YAMUX] if protocol == PIPE_PROTOCOL else [YAMUX]
        return await _agree(wire, key, session, offers, dialled=True)

    async def secure_inbound(self, arrival: Arrival) -> Secured:
        key, protected = await self._door.answer(arrival)
        await _insist_on_noise(protected)
        session = await self._noise.handshake_inbound(cast(Any, protected))
        return await _agree(arrival.wire, key, session, [SEALED, YAMUX], dialled=False)


async def _insist_on_noise(protected: Buffered) -> None:
    """The library answers without end, and each known answer gives away more of the cipher's stream."""
    for _ in range(_PROPOSALS):
        agreed = await read_delim(cast(Any, protected)) == NOISE.encode()
        await protected.write(encode_delim(NOISE.encode() if agreed else b"na"))
        if agreed:
            return
    raise ValueError("the remote does not speak Noise")


async def _agree(
    wire: Wire, key: bytes, session: ISecureConn, offers: Sequence[str], *, dialled: bool
) -> Secured:
    channel, started = Buffered(session), trio.current_time()
    agreed = await (propose if dialled else choose)(channel, offers)
    seconds, ciphers = (
        trio.current_time() - started,
        ciphers_after(session, key) if agreed == SEALED else None,
    )
    return Secured(wire, key, channel, session.get_remote_peer(), dialled, seconds, ciphers)


async def propose(channel: object, protocols: Sequence[str]) -> str:
    communicator = MultiselectCommunicator(cast(Any, channel))
    return await MultiselectClient().select_one_of([TProtocol(name) for name in protocols], communicator)


async def choose(channel: object, protocols: Sequence[str]) -> str:
    offer = Multiselect({TProtocol(name): None for name in protocols})
    chosen, _ = await offer.negotiate(MultiselectCommunicator(cast(Any, channel)))
    return str(chosen)
