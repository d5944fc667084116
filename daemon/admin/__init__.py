"""The admin socket, through which a peer's owner looks after it.

Of the rest of the daemon, it imports only `state`.
"""
