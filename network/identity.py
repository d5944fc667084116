"""A peer's secret, and the public name that follows from it."""

import secrets

from peerd.network.p2p.keys import Identity


def new_secret() -> bytes:
    """An Ed25519 seed."""
    return secrets.token_bytes(32)


def peer_id(secret: bytes) -> str:
    return Identity(secret).peer
