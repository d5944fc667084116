"""One cipher in place of two, for the rest of a connection whose handshake is done.

A record is a length of two bytes, then that many under ChaCha20-Poly1305, with its number as the nonce.
"""

import struct
from typing import Any, NamedTuple, cast

from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from libp2p.abc import ISecureConn

_LENGTH = struct.Struct("!H")
_NONCE = struct.Struct("!4xQ")
_TAG_BYTES = 16
RECORD_BYTES = 65535 - _TAG_BYTES  # of content


class Sealer:
    def __init__(self, key: bytes) -> None:
        self._encrypt = ChaCha20Poly1305(key).encrypt
        self._number = 0

    def seal(self, data: bytes) -> bytes:
        if len(data) > RECORD_BYTES:
            starts = range(0, len(data), RECORD_BYTES)
            return b"".join(self.seal(data[start : start + RECORD_BYTES]) for start in starts)
        self._number += 1
        return _LENGTH.pack(len(data) + _TAG_BYTES) + self._encrypt(_NONCE.pack(self._number), data, None)


class Opener:
    def __init__(self, key: bytes) -> None:
        self._decrypt = ChaCha20Poly1305(key).decrypt
        self._number = 0
        self._partial = b""

    def open(self, data: bytes) -> bytes:
        """What is in the records that `data` completes. Raises `InvalidTag` for any but the next one sent."""
        data, content, start = self._partial + data, b"", 0
        while (body := start + _LENGTH.size) <= len(data):
            if (end := body + (data[start] << 8 | data[start + 1])) > len(data):
                break
            self._number += 1
            content += self._decrypt(_NONCE.pack(self._number), data[body:end], None)
            start = end
        self._partial = data[start:]
        return content


class Ciphers(NamedTuple):
    sealer: Sealer
    opener: Opener


def ciphers_after(session: ISecureConn, swarm_key: bytes) -> Ciphers:
    """Each direction's key needs both Noise's secret and the swarm's, as the two layers did."""
    noise = cast(Any, session).conn.noise_state.noise_protocol

    def derive(secret: bytes) -> bytes:
        return HKDF(SHA256(), 32, swarm_key, b"peerd records" + noise.handshake_hash).derive(secret)

    return Ciphers(Sealer(derive(noise.cipher_state_encrypt.k)), Opener(derive(noise.cipher_state_decrypt.k)))
