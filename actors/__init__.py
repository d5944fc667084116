"""What a peer does. The outside world arrives as arguments, so it imports only `protocol`.

    dht/      keeps the view of the swarm
    span/     runs legs on the blocks that this peer holds
    placing/  chooses, loads and hands over those blocks
    session/  takes requests, and sees each through

In each, `actor.py` or `keeper.py` is the place to begin.
"""
