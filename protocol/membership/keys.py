"""How the swarm's key changes when peers are removed, and who may still talk to its members.

Identities cost nothing, so a ban on one would keep nobody out. A new key goes only to its *heirs*: the
peers that were in the swarm when it was made.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import msgspec

from peerd.protocol import limits
from peerd.protocol.membership.contact import PeerId
from peerd.protocol.membership.naming import label_of

Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]

# Reasons for closing a link. Older releases show them and newer ones recognise them, so they never change.
REMOVED = "this peer was removed from the swarm, and the swarm's key was changed"
OUTDATED = (
    "the swarm's key was changed when a peer was removed, so earlier invites no longer work. "
    "Get a new one with `swarmctl invite` on a member"
)


class Change(msgspec.Struct, frozen=True):
    secret: Key
    author: PeerId
    removed: tuple[PeerId, ...]  # all that its author knew of
    heirs: tuple[PeerId, ...]

    def __repr__(self) -> str:
        return f"Change(author={self.author!r})"  # the secret stays out of logs and tracebacks


class KeyHistory(msgspec.Struct, frozen=True):
    """Empty until the first removal, and at a joiner until a neighbour has told it."""

    changes: tuple[Change, ...] = ()  # in force: several, if their authors did not know of each other's
    former: tuple[Key, ...] = ()  # newest first

    def __repr__(self) -> str:
        return f"KeyHistory(changes={self.changes!r})"


class Removal(msgspec.Struct, frozen=True):
    """What came of one. The peers are given with their names, by id."""

    removed: str
    name: str | None
    informed: dict[str, str | None]
    awaited: dict[str, str | None]  # heirs that have not confirmed the new key
    away: dict[str, str | None]  # they need a new invite


class Keys:
    """The key in force, and all that follows from its history."""

    def __init__(self, key: bytes, history: KeyHistory | None = None) -> None:
        """`key` counts only while the history is empty."""
        self.history = history = history or KeyHistory()
        changes = history.changes
        secrets = [change.secret for change in changes]
        self.key = _combined(secrets) if secrets else key
        self.known = tuple(dict.fromkeys([self.key, *secrets, *history.former]))[: limits.FORMER_KEYS + 1]
        self.removed = frozenset(peer for change in changes for peer in change.removed)
        rosters = [frozenset(change.heirs) for change in changes] or [frozenset()]
        self.heirs = frozenset.intersection(*rosters) - self.removed
        # Lets records show who has which key.
        self.mark = (
            hashlib.blake2b(self.key, digest_size=8, person=b"peerd mark").digest() if changes else b""
        )

    def objection(self, peer: str, key: bytes) -> str | None:
        """What `peer` is told, if a connection that it made under `key` is not a member's."""
        if peer in self.removed:
            return REMOVED
        return None if key == self.key or peer in self.heirs else OUTDATED

    def changed(self, secret: bytes, author: str, removing: Iterable[str], members: Iterable[str]) -> "Keys":
        removed = self.removed.union(removing)
        change = Change(secret, author, tuple(sorted(removed)), tuple(sorted({author, *members} - removed)))
        return Keys(secret, KeyHistory((change,), self.known[: limits.FORMER_KEYS]))

    def merged(self, theirs: KeyHistory) -> "Keys":
        """Members come to the same key in whatever order they hear. It is `self` if nothing was news.

        A change yields only to a history that holds its secret, which the peer that it removed never has.
        """
        ours = self.history
        former = [*(key for key in theirs.former if key not in ours.former), *ours.former]
        standing = {
            each.secret: each for each in (*theirs.changes, *ours.changes) if each.secret not in former
        }
        changes = tuple(standing[secret] for secret in sorted(standing))
        if not changes or changes == ours.changes:
            return self
        if self.key not in (*standing, *former, _combined(list(standing))):
            former.insert(0, self.key)
        return Keys(self.key, KeyHistory(changes, tuple(former[: limits.FORMER_KEYS])))

    def wants_renewal_by(self, peer: str) -> bool:
        """Peers removed at once may each have heard the other's secret, and could put the two together."""
        changes = self.history.changes
        is_author = any(change.author == peer for change in changes)
        return is_author and not any(self.removed.issubset(change.removed) for change in changes)


def _combined(secrets: Sequence[bytes]) -> bytes:
    if len(secrets) == 1:
        return secrets[0]
    return hashlib.blake2b(b"".join(sorted(secrets)), digest_size=32, person=b"peerd keys").digest()


def listed(names: Mapping[str, str | None]) -> str:
    return ", ".join(label_of(peer, name) for peer, name in names.items())
