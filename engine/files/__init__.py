"""A model's files: where they come from, whether they are sound, and how their tensors are read.

It imports no other room.
"""
