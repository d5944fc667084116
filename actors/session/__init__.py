"""The session actor, which takes requests: `actor` has sessions, a session calls, and a call routes.

Of the other actors, it imports only a span's turn, on which a draft model runs.
"""
