"""The admin socket, through which a peer's owner looks after it.

Of the other rooms, it may import `settings` and `state`.
"""
