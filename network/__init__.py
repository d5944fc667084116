"""Links between peers, carried by py-libp2p.

Only `p2p/` knows that library. It may import `protocol` alone.
"""
