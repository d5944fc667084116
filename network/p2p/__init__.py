"""`Transport` on py-libp2p: TCP, the swarm's key, Noise, then sealed records, or yamux and Kademlia.

It composes the library's layers without its host, which refuses every connection after its 250th, dials
unasked and trims connections. The release is pinned, because some workarounds use its private names.
"""

from peerd.network.p2p import importing

importing.prepare_libp2p()

from peerd.network.p2p.node import Node, open_transport  # noqa: E402

__all__ = ["Node", "open_transport"]
