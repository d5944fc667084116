"""Finds a peer by what a user typed."""

from collections.abc import Mapping

from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import short_id

_SHORTEST_ID = 4


def find_peer(asked: str, names: Mapping[str, str | None]) -> str:
    """`names` are by id. Takes an id, its end as commands print it, or a name."""
    end = asked.strip().rstrip("*").lstrip("….")
    found = (
        [peer for peer in names if peer == end]
        or [peer for peer, name in names.items() if name and name.casefold() == end.casefold()]
        or [peer for peer in names if len(end) >= _SHORTEST_ID and peer.endswith(end)]
    )
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{names[peer] or 'unnamed'} ({short_id(peer)})" for peer in found or names)
    if found:
        raise InvalidRequest(f"{asked[:80]!r} could mean {listed}; give the end of its id")
    raise InvalidRequest(f"there is no peer {asked[:80]!r}; the swarm has {listed}")
