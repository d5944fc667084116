"""A peer's settings, from flags, variables and the config file.

It imports no other part of the daemon.
"""
