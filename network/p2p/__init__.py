"""`Transport` on py-libp2p: TCP, the swarm's key, Noise, yamux and Kademlia. See `docs/libp2p.md`."""

from peerd.network.p2p import importing

importing.prepare_libp2p()

from peerd.network.p2p.node import Node, open_transport  # noqa: E402

__all__ = ["Node", "open_transport"]
