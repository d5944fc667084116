"""Links between peers, carried by py-libp2p."""
