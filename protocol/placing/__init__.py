"""Which blocks a peer should hold, and when it should move.

It may import `membership` and `requests`.
"""
