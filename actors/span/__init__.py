"""The span actor, which runs legs on the blocks that this peer holds.

It imports no other actor.
"""
