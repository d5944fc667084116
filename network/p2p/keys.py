"""Ed25519 identities and their signatures."""

from libp2p.crypto import ed25519
from libp2p.peer.id import ID


class Identity:
    def __init__(self, secret: bytes) -> None:
        # Given an empty seed, the library would invent an identity.
        if len(secret) != 32:
            raise ValueError(f"a peer's secret has 32 bytes, not {len(secret)}")
        self.keys = ed25519.create_new_key_pair(secret)
        self.id = ID.from_pubkey(self.keys.public_key)
        self.peer = self.id.to_base58()

    def sign(self, data: bytes) -> bytes:
        return self.keys.private_key.sign(data)


def verify(peer: str, data: bytes, signature: bytes) -> bool:
    try:
        key = ID.from_base58(peer).extract_public_key()
        if not isinstance(key, ed25519.Ed25519PublicKey):
            return False
        # One key has one name: other spellings of it would let a peer pass for several.
        return ID.from_pubkey(key).to_base58() == peer and key.verify(data, signature)
    except (TypeError, ValueError):
        return False
