"""The keeper, which chooses, loads and hands over this peer's blocks.

Of the other actors, it imports only the spans that it owns.
"""
