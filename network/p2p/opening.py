"""A connection's first bytes, which show the swarm's key.

libp2p's opening is a nonce and a greeting under Salsa20, which anyone who saw it can send again. So a
dialler marks its nonce, in a way that older listeners do not notice. A listener that sees the mark answers
with a challenge, and both start afresh under a key made from it. The mark cannot be taken off a recording,
since the greeting depends on the nonce.
"""

import enum
import hmac
import os
from collections.abc import Sequence
from typing import Any, cast

from Crypto.Cipher import Salsa20
from libp2p.protocol_muxer.multiselect import MULTISELECT_PROTOCOL_ID
from libp2p.security.pnet.psk_conn import PskConn
from libp2p.utils.varint import encode_delim

from peerd.network.p2p.buffered import Buffered, WrongKey
from peerd.network.p2p.tcp import Wire
from peerd.protocol import limits
from peerd.protocol.wire.keyring import Keyring

GREETING = encode_delim(MULTISELECT_PROTOCOL_ID.encode())
_NONCE_BYTES = 8
_SALT_BYTES = 4  # of a marked nonce
_OPENING_BYTES = _NONCE_BYTES + len(GREETING)


class _Mark(enum.Enum):
    CALL = b"call"
    CHALLENGE = b"challenge"
    ANSWER = b"answer"  # to an older dialler, whose opening it would otherwise pass for


class Proof(enum.IntEnum):
    """How well a caller has shown the present key."""

    NONE = 0
    UNCHALLENGED = 1  # an older release, or a recording of one
    FRESH = 2


def _marked(key: bytes, mark: _Mark, salt: bytes | None = None) -> bytes:
    salt = salt or os.urandom(_SALT_BYTES)
    return (salt + hmac.digest(key, b"peerd " + mark.value + salt, "sha256"))[:_NONCE_BYTES]


def _bears(key: bytes, mark: _Mark, nonce: bytes) -> bool:
    return hmac.compare_digest(nonce, _marked(key, mark, nonce[:_SALT_BYTES]))


def _enciphered(wire: Wire, key: bytes, *, reading: Any = None, writing: Any = None) -> PskConn:
    connection = PskConn(cast(Any, wire), key.hex())
    connection.read_cipher, connection.write_cipher = reading, writing
    return connection


def _afresh(wire: Wire, key: bytes, nonce: bytes, challenge: bytes) -> Buffered:
    fresh = hmac.digest(key, b"peerd connection" + nonce + challenge, "sha256")
    return Buffered(_enciphered(wire, fresh), GREETING)


async def _greet(wire: Wire, key: bytes, mark: _Mark) -> tuple[bytes, Any]:
    """The nonce, and the cipher for what follows."""
    nonce = _marked(key, mark)
    cipher = Salsa20.new(key, nonce)
    await wire.write(nonce + cipher.encrypt(GREETING))
    return nonce, cipher


async def call(wire: Wire, key: bytes) -> Buffered:
    """The dialler's side. It has greeted, and reads the other's greeting next, or raises `WrongKey` there."""
    ours, cipher = await _greet(wire, key, _Mark.CALL)
    theirs = await wire.read(_NONCE_BYTES)
    if not _bears(key, _Mark.CHALLENGE, theirs):
        return Buffered(_enciphered(wire, key, reading=Salsa20.new(key, theirs), writing=cipher), GREETING)
    channel = _afresh(wire, key, ours, theirs + await wire.read(len(GREETING)))
    await channel.write(GREETING)
    return channel


class Door:
    """The listener's side. It knows former keys too, so that their holders can be told what happened."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self._seen: dict[bytes, None] = {}  # the nonces of unchallenged openings, oldest first

    async def answer(self, arrival: "Arrival") -> tuple[bytes, Buffered]:
        """The caller's key, and a channel on which both have greeted. Or else it raises `WrongKey`."""
        wire = arrival.wire
        # Judged as a whole, or a stranger could guess it a byte at a time.
        opening = await wire.read(_OPENING_BYTES)
        nonce, found = opening[:_NONCE_BYTES], _decipher(opening, self._keyring.keys.known)
        if found is None or nonce in self._seen or _bears(found[0], _Mark.ANSWER, nonce):
            # To a peer of another swarm this looks like a greeting under another key, so it names the fault.
            await wire.write(os.urandom(_OPENING_BYTES))
            wire.skip_unread()
            raise WrongKey
        key, reading = found
        if _bears(key, _Mark.CALL, nonce):
            challenge = _marked(key, _Mark.CHALLENGE) + os.urandom(len(GREETING))
            await wire.write(challenge)
            channel, proof = _afresh(wire, key, nonce, challenge), Proof.FRESH
            await channel.read(len(GREETING))
            await channel.write(GREETING)
        else:
            self._remember(nonce)
            _, writing = await _greet(wire, key, _Mark.ANSWER)
            channel = Buffered(_enciphered(wire, key, reading=reading, writing=writing))
            proof = Proof.UNCHALLENGED
        if key == self._keyring.key:
            arrival.proof = proof
        return key, channel

    def _remember(self, nonce: bytes) -> None:
        self._seen[nonce] = None
        if len(self._seen) > limits.OPENINGS:
            del self._seen[next(iter(self._seen))]


class Arrival:
    """A caller whose handshake is not finished."""

    def __init__(self, wire: Wire, caller: str) -> None:
        self.wire = wire
        self.caller = caller
        self.proof = Proof.NONE


def _decipher(opening: bytes, keys: Sequence[bytes]) -> tuple[bytes, Any] | None:
    """The key under which it is a greeting, and the cipher for what follows."""
    for key in keys:
        cipher = Salsa20.new(key, opening[:_NONCE_BYTES])
        if hmac.compare_digest(cipher.decrypt(opening[_NONCE_BYTES:]), GREETING):
            return key, cipher
    return None
