"""Which blocks a peer should hold, and when it should move.

It imports only `membership`.
"""
