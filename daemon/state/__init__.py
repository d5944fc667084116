"""The state folder, in which a peer keeps its identity and its swarm.

It imports no other part of the daemon.
"""
