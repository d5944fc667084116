"""Which hash a piece has, where only members say so."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress

from peerd.engine.files.pieces.piece import PieceHasher
from peerd.engine.files.shared.members import Members
from peerd.protocol.engine import OnProgress
from peerd.protocol.membership.stock import MemberLost, Piece, Stock


def agreed(offers: Iterable[Mapping[Piece, bytes]]) -> tuple[dict[Piece, bytes], set[int]]:
    """The hashes on which all who have a piece agree, and the offsets at which they differ."""
    claims: dict[int, tuple[Piece, bytes]] = {}
    disputed = set()
    for offer in offers:
        for claim in offer.items():
            if claims.setdefault(claim[0].offset, claim) != claim:
                disputed.add(claim[0].offset)
    return dict(claim for offset, claim in claims.items() if offset not in disputed), disputed


def settle(
    members: Members, sha256: str, stocks: Mapping[str, Stock], label: str, progress: OnProgress
) -> dict[Piece, bytes]:
    """The true hashes of all that is offered, by reading a whole file through. Empty if none is sound."""
    cuts = {tuple(stock.hashes()) for stock in stocks.values()}
    for peer, stock in stocks.items():
        if not stock.whole:
            continue
        whole, hashers, done = hashlib.sha256(), {pieces: PieceHasher(pieces) for pieces in cuts}, 0
        with suppress(MemberLost), members.connect(peer, sha256) as read:
            for chunk in read([Piece(0, stock.size)]):
                whole.update(chunk)
                for hasher in hashers.values():
                    hasher.update(chunk)
                progress(label, done := done + len(chunk), stock.size)
        if whole.hexdigest() == sha256:
            return {
                piece: digest
                for pieces, hasher in hashers.items()
                for piece, digest in zip(pieces, hasher.hashes, strict=False)
            }
    return {}
