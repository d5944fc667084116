"""The DHT actor, which keeps this peer's view of the swarm.

It imports no other actor.
"""
