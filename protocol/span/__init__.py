"""How one span shares its cache and its turns among legs, and the life of each leg.

It may import every other room.
"""
