"""Takes a sequence's cache back to an earlier position.

Full attention goes back anywhere. A recurrent state, or a window that has moved on, goes back to a snapshot,
and the positions between are computed again from the leg's own inputs. So no caller needs to know.
"""
