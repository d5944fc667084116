"""The session actor, which takes requests: `actor` has sessions, a session calls, and a call routes.

It may import `span`, whose turns a draft model borrows.
"""
