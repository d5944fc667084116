"""How peers are shown to users, and how what a user types finds a peer or a session."""

import re
from collections.abc import Iterable, Mapping

from peerd.protocol.errors import InvalidRequest
from peerd.protocol.membership.contact import short_id

_SHORTEST_ID = 4


def label_of(peer: str, name: str | None) -> str:
    """One word. The id's end is always in it, since the peers of one host share their name."""
    return f"{name}#{short_id(peer).lstrip('…')}" if name else short_id(peer)


def find_peer(asked: str, names: Mapping[str, str | None]) -> str:
    """`names` are by id. Takes an id, its end, a name, or a label as commands print it."""
    word = asked.strip().rstrip("*")
    end = re.split("[#…]", word)[-1].lstrip(".")
    found = (
        [peer for peer in names if peer == word]
        or [peer for peer, name in names.items() if name and name.casefold() == word.casefold()]
        or [peer for peer in names if len(end) >= _SHORTEST_ID and peer.endswith(end)]
    )
    if len(found) == 1:
        return found[0]
    listed = ", ".join(label_of(peer, names[peer]) for peer in found or names)
    if found:
        raise InvalidRequest(f"{asked[:80]!r} could mean {listed}; give one of those")
    raise InvalidRequest(f"there is no peer {asked[:80]!r}; the swarm has {listed}")


def find_session(asked: str, sessions: Iterable[str], entry: str) -> str:
    """Takes an id, or its start as the page shows it. `entry` is the label of the peer that has them."""
    word, ids = asked.strip(), sorted(set(sessions))
    found = [word] if word in ids else [i for i in ids if len(word) >= _SHORTEST_ID and i.startswith(word)]
    if len(found) == 1:
        return found[0]
    if found:
        raise InvalidRequest(f"{word!r} could mean {', '.join(found)}; give one of those")
    raise InvalidRequest(
        f"{entry} has no session {word!r}; `swarmctl sessions` lists those that it has. "
        "Cancel any other at the peer where it entered."
    )
