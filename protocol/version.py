"""Versions of the release and of what it sends."""

RELEASE = "0.1.0"

# Two peers talk if each one's WIRE is at least the other's OLDEST_WIRE.
WIRE = 1
OLDEST_WIRE = 1
