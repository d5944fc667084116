"""Who is in the swarm: contacts, invites, signed records and their gossip.

It imports no other room.
"""
